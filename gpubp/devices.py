"""Choosing the device, and the engine that runs on it."""

from __future__ import annotations

import os
import re
import threading
import warnings
from contextlib import ExitStack
from functools import cache
from typing import TYPE_CHECKING

from gpubp.errors import DeviceError
from gpubp_kernels.architecture import Architecture
from gpubp_kernels.array_engine import ArrayEngine
from gpubp_kernels.contract import Engine
from gpubp_kernels.cuda import discovery

if TYPE_CHECKING:
    from gpubp_kernels.cuda.gpu import Gpu

PRECISIONS = ("float32", "float64", "tf32", "bf16")
ENGINES = ("fused", "array")
_LOCAL_RANK = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


def resolve(device: str) -> str:
    """ "cpu" or "cuda:N", for a device that works."""
    if device == "cpu":
        return "cpu"
    if device == "auto":
        return _automatic()
    if not isinstance(device, str) or not re.fullmatch(r"cuda(:[0-9]+)?", device):
        raise ValueError(f"unknown device {device!r}; choose from auto, cpu, cuda, cuda:N")
    return f"cuda:{gpu(device).index}"


def gpu(device: str) -> Gpu:
    """The GPU called "cuda" or "cuda:N". If it does not work, DeviceError gives the cause and the remedy."""
    opened = _open(int(device.partition(":")[2] or 0))
    if isinstance(opened, str):
        raise DeviceError(f"cannot use {device}: {opened}")
    return opened


def make_engine(architecture: Architecture, device: str, engine: str, threads: int | None, autotune: bool) -> Engine:
    """The fused engines are imported here, as Numba alone takes a third of a second."""
    if device == "cpu" and engine == "array":
        return ArrayEngine(architecture)
    if device == "cpu":
        from gpubp_kernels.cpu.engine import CpuEngine

        return CpuEngine(architecture, threads)
    from gpubp_kernels.cuda.array_engine import GpuArrayEngine
    from gpubp_kernels.cuda.engine import CudaEngine

    if engine == "array":
        return GpuArrayEngine(architecture, gpu(device))
    return CudaEngine(architecture, gpu(device), autotune=autotune)


class OnGpu:
    """A network's lock, which also makes its GPU the current one: CuPy checks and scores arrays there."""

    def __init__(self, lock: threading.RLock, device: str) -> None:
        self._lock, self._gpu = lock, gpu(device)
        self._selections: list[ExitStack] = []

    def __enter__(self) -> None:
        with ExitStack() as stack:
            stack.enter_context(self._gpu.selected())  # first, as it raises after a fork, when the lock may be taken
            stack.enter_context(self._lock)
            self._selections.append(stack.pop_all())

    def __exit__(self, *_: object) -> None:
        self._selections.pop().close()


def forget() -> None:
    """Clear the cached results of GPU discovery."""
    for function in (driver, _open, _automatic):
        function.cache_clear()


driver = cache(discovery.find_driver)


@cache
def _open(index: int) -> Gpu | str:
    """A working GPU, or the reason why it cannot be used."""
    try:
        return discovery.open_gpu(driver(), index)
    except DeviceError as error:
        return str(error)


@cache
def _automatic() -> str:
    found = driver()
    if found is None or not (found.gpus or found.error):
        return "cpu"
    problems, count = [], max(found.gpus, 1)
    first = next((int(rank) for name in _LOCAL_RANK if (rank := os.environ.get(name, "")).isdecimal()), 0)
    for index in ((first + turn) % count for turn in range(count)):  # or every rank would keep a context on GPU 0
        if not isinstance(opened := _open(index), str):
            return f"cuda:{index}"
        problems.append(opened)
    warnings.warn(f"using the CPU, although this machine has a GPU: {problems[0]}", stacklevel=2)
    return "cpu"


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=forget)
