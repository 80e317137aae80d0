"""The fused CPU engine, in Numba.

engine               the contract, as jobs for compiled code
  plan, memory       which threads take what, and where each array lies
  step, products     Numba: a step as stages, and a product as cache blocks
    tiles, rows, epilogues   vector kernels, written with `vector` and `functions` and compiled by `compiler`
"""
