"""Choosing the device, and the engine that runs on it."""

import re

from gpubp.errors import DeviceError
from gpubp_kernels.array_engine import ArrayEngine
from gpubp_kernels.contract import Architecture, Engine

PRECISIONS = ("float32", "float64", "tf32", "bf16")
ENGINES = ("fused", "array")


def resolve(device: str) -> str:
    """ "cpu" or "cuda:N", for a device that works."""
    if not isinstance(device, str) or not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device):
        raise ValueError(f"unknown device {device!r}; choose from auto, cpu, cuda, cuda:N")
    if device.startswith("cuda"):
        raise DeviceError("there is no CUDA engine")
    return "cpu"


def make_engine(architecture: Architecture, device: str, engine: str, threads: int | None) -> Engine:
    if engine == "array":
        return ArrayEngine(architecture)
    from gpubp_kernels.cpu.engine import CpuEngine  # Numba takes a third of a second to import

    return CpuEngine(architecture, threads)
