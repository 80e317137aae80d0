"""Races against other libraries. docs/benchmarking.md says how to run them."""

import sys
from pathlib import Path

from bench import isa

ROOT = Path(__file__).parent.parent

sys.path.insert(0, str(ROOT / "kernels"))  # so that a checkout needs no installing, and is itself what gets timed

if isa.held():
    isa.hide_avx512()  # before any library asks the processor, in child processes too
