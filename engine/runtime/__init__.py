"""Who runs next, and each step on the device."""
