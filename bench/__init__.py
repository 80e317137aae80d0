"""Races against other libraries. docs/benchmarking.md says how to run them."""

import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent

sys.path.insert(0, str(ROOT / "kernels"))  # so that a checkout needs no installing, and is itself what gets timed
