"""The fused CPU engine, in Numba."""
