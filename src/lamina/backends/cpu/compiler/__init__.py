"""Compiles the kernels' Python to machine code. Only `numba_types` imports Numba."""
