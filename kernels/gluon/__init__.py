"""Attention kernels made for one chip each, in Triton's Gluon."""
