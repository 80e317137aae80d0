"""The engine for `device="cpu"`."""

from gpubp_kernels.array_engine import ArrayEngine
from gpubp_kernels.contract import Architecture


class CpuEngine(ArrayEngine):
    def __init__(self, architecture: Architecture, threads: int | None) -> None:
        super().__init__(architecture)
