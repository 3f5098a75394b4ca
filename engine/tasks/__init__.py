"""Whole jobs over a Vlm."""
