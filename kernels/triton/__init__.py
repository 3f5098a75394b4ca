"""Triton kernels. Import these only after `gpu.triton_problem` has returned None."""
