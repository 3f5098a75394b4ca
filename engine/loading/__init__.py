"""From a model's files to weights on a device."""
