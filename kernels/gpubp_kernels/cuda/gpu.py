"""One GPU: its limits, and the kernels compiled for it."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from gpubp_kernels import compiling
from gpubp_kernels.backend import DeviceError, HostArray
from gpubp_kernels.cuda import cublaslt
from gpubp_kernels.cuda.discovery import FORKED, driver_release
from gpubp_kernels.cuda.ledger import Ledger
from gpubp_kernels.cuda.records import records
from gpubp_kernels.cuda.source import Kernel, parameter_types
from gpubp_kernels.cuda.work import Limits

Stream: TypeAlias = Any  # a cupy.cuda.Stream
Command: TypeAlias = Callable[[Stream], object]  # puts some work on a stream, and does not wait for it

OLDEST = 70  # compute capability


def cache_folder() -> Path | None:
    """Where CuPy keeps compiled kernels, unless it keeps them in memory."""
    if os.environ.get("CUPY_CACHE_IN_MEMORY") == "1":
        return None
    return Path(os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache"))


def import_cupy() -> Any:
    """CuPy fails if it cannot write to its cache folder. Then it is told to keep compiled kernels in memory."""
    if "cupy" not in sys.modules and "CUPY_CACHE_DIR" not in os.environ and (folder := cache_folder()):
        with suppress(OSError):
            os.makedirs(folder, exist_ok=True)
        if not os.access(folder, os.W_OK):
            os.environ.update(CUPY_CACHE_IN_MEMORY="1", CUPY_CACHE_DIR=os.sep)  # which exists, and is then never used
    return importlib.import_module("cupy")


class Gpu:
    """Making one imports CuPy, and proves that a kernel compiles and runs. Any number of threads may share it."""

    def __init__(self, index: int) -> None:
        self.index, self._process = index, os.getpid()
        self.xp: Any = import_cupy()
        self._compiled = lru_cache(maxsize=1024)(self._compile)
        with self.selected():
            card = self.xp.cuda.runtime.getDeviceProperties(index)
            self.name: str = card["name"].decode()
            self.limits = Limits(
                10 * card["major"] + card["minor"],
                card["multiProcessorCount"],
                card["sharedMemPerBlockOptin"],
                card["totalGlobalMem"],
            )
            if self.limits.capability < OLDEST:
                raise DeviceError(f"the {self.name} is too old: gpubp needs compute capability 7.0 or later")
            self._try_a_kernel()

    def selected(self) -> Any:
        """A context in which this is the current device."""
        if os.getpid() != self._process:
            raise DeviceError(FORKED)
        return self.xp.cuda.Device(self.index)

    @property
    def stream(self) -> Stream:
        """The caller's stream. Work goes there, so it follows whatever made the caller's arrays."""
        return self.xp.cuda.get_current_stream()

    def new_stream(self) -> Stream:
        return self.xp.cuda.Stream(non_blocking=True)

    def new_event(self) -> Any:
        return self.xp.cuda.Event(disable_timing=True)

    def pinned(self, size: int) -> HostArray:
        """Host bytes that the GPU can copy from and to while the host goes on."""
        return np.frombuffer(self.xp.cuda.alloc_pinned_memory(size), np.uint8, size)

    def available_memory(self) -> int:
        pool = self.xp.get_default_memory_pool()
        available = self.xp.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
        return int(min(available, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else available)

    @cached_property
    def library(self) -> cublaslt.Library:
        return cublaslt.Library()

    @cached_property
    def library_version(self) -> int | None:
        with suppress(Exception):  # the library plan's check names the cause
            return self.library.version
        return None

    @cached_property
    def ledger(self) -> Ledger:
        cuda = self.xp.cuda
        versions = cuda.runtime.driverGetVersion(), driver_release(), self.xp.__version__, cuda.nvrtc.getVersion()
        folder = cache_folder()
        return Ledger(folder and folder / "gpubp", (self.name, self.limits, versions))

    def launch(self, kernel: Kernel, grid: int | tuple[int, int], *arguments: Any) -> Command:
        """Compile `kernel` if need be, and bind it to `arguments`, each cast to its parameter's type."""
        cast = records(kernel.real).argument
        arguments = tuple(cast(*pair) for pair in zip(parameter_types(kernel.name), arguments, strict=True))
        blocks = grid if isinstance(grid, tuple) else (grid,)
        bound = partial(self._compiled(kernel), blocks, (kernel.threads,), arguments, shared_mem=kernel.shared)
        return lambda stream: bound(stream=stream)

    def _compile(self, kernel: Kernel) -> Any:
        compiled = self.xp.RawKernel(kernel.text(), kernel.name, kernel.options)
        with compiling.timed():
            compiled.compile()
        if kernel.shared:
            compiled.max_dynamic_shared_size_bytes = kernel.shared
        return compiled

    def _try_a_kernel(self) -> None:
        flag = self.xp.zeros(1, np.int32)
        self.xp.RawKernel('extern "C" __global__ void hello(int* flag) { *flag = 1; }', "hello")((1,), (1,), (flag,))
        if flag.get()[0] != 1:
            raise DeviceError(f"the {self.name} ran a kernel wrongly. Check the driver with nvidia-smi")


def clear(array: Any) -> Command:
    """Zero a contiguous device array."""
    return lambda stream: array.data.memset_async(0, array.nbytes, stream)
