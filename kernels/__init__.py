"""Triton kernels, their plain-torch reference implementations, and what the GPU can run."""
