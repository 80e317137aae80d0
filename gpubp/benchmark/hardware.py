"""Measuring a device: the ceiling of which a step's speed is a share, and the memory that a call takes."""

import tracemalloc
from collections.abc import Callable
from functools import cache

import numpy as np

from gpubp import devices
from gpubp.benchmark.timing import BRIEF, Run, race, repeated
from gpubp.errors import DeviceError
from gpubp_kernels.backend import Array, HostArray


def _rate(run: Run, work: float) -> float:
    return work / race({"ceiling": run}, BRIEF)["ceiling"].low


def gpus() -> tuple[list[str], str | None]:
    """The GPUs that work, or why there is none."""
    found: list[str] = []
    try:
        while True:
            found.append(devices.resolve(f"cuda:{len(found)}"))
    except DeviceError as error:
        return found, None if found else str(error)


def gpu_name(device: str) -> str:
    return device


def to_device(array: HostArray, device: str) -> Array:
    """`array` where a network on "cpu" or "cuda:N" reads it without a transfer."""
    return array


def cpu_flops(precision: str, size: int = 1536) -> dict[str, float]:
    """Flop per second of a large BLAS product, and of FMAs that touch no memory."""
    from gpubp_kernels.cpu import peak

    dtype = np.dtype(precision)
    a, b, out = np.random.default_rng(0).standard_normal((3, size, size), dtype)
    fma = peak.flops(dtype)  # first, while no BLAS thread spins
    return {"blas": _rate(repeated(lambda: np.matmul(a, b, out=out)), 2 * size**3), "fma": fma}


@cache
def ceiling(device: str, precision: str) -> float:
    """The most flop per second that the device was seen to do."""
    return max(cpu_flops(precision).values())


def peak_memory(call: Callable[[], object], device: str = "cpu") -> int:
    """The most bytes that `call` held on the device. On a CPU, that is what Python and NumPy allocated."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
