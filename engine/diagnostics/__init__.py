"""Checks and timings of the user's own machine."""
