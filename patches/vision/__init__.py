"""Faster forwards for the vision encoders."""
