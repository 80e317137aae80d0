"""Formulas as expressions, so that one definition serves NumPy, CuPy, Numba and CUDA."""
