"""Quantised layers, and any layer as a matrix."""
