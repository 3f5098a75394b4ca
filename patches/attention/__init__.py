"""The attention backends and the choice among them."""
