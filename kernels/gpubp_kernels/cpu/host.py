"""What this machine offers: its vector registers, its caches, and the threads that we may use."""

import os
import platform
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from numba.core.registry import cpu_target


class Target(NamedTuple):
    """An instruction set and an element type. Every kernel is written for any of them."""

    vector_bytes: int
    registers: int
    item: int  # bytes in an element: 4 or 8
    machine: str  # "x86", "arm" or "other": for the few instructions that LLVM has no portable name for
    l1: int = 32 << 10  # bytes of one core's data caches
    l2: int = 512 << 10

    @property
    def instruction_set(self) -> tuple[object, ...]:
        """All that a kernel's code depends on. The step takes the caches' sizes as data."""
        return self.vector_bytes, self.registers, self.item, self.machine

    @property
    def lanes(self) -> int:
        return self.vector_bytes // self.item

    @property
    def panel_vectors(self) -> int:
        """The widest panel. The sparse tile holds a row of its sums in registers, and 64 rows of it about fill L1."""
        return min(14, 512 // self.vector_bytes)

    @property
    def paired_vectors(self) -> int:
        """The widest panel of which the sparse tile holds two rows, beside their factors and one vector of weights."""
        return min((self.registers - 3) // 2, self.panel_vectors)

    @property
    def block_rows(self) -> int:
        """The most rows that pass over a panel before the next is taken up. Their sums take half of L2 at most."""
        return min(max(self.l2 // (2 * self.panel_vectors * self.vector_bytes) // 64, 2) * 64, 512)

    @property
    def tile_heights(self) -> tuple[int, ...]:
        """The most rows in a dense register tile that is 1, 2, ... vectors wide.

        The sums, one row of the right operand and one broadcast value must fit the registers, and more than 8 rows
        would need more address registers than x86 has.
        """
        return (8, 8, 8, 6) if self.registers >= 32 else (8, 6, 4)


@cache
def target(item: int) -> Target:
    machine = platform.machine().lower()
    if machine in ("arm64", "aarch64"):
        return Target(16, 32, item, "arm", *_caches())
    features = cpu_target.target_context.codegen().magic_tuple()[2].split(",")  # follows NUMBA_CPU_FEATURES
    width, registers = (64, 32) if "+avx512dq" in features else (32, 16) if "+avx" in features else (16, 16)
    return Target(width, registers, item, "x86" if machine in ("x86_64", "amd64") else "other", *_caches())


def _caches() -> tuple[int, ...]:
    """The sizes of L1 and L2 where Linux tells them, and those of all Apple's performance cores at the least."""
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return 128 << 10, 2 << 20
    sizes = {}
    with suppress(OSError, ValueError):
        for index in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
            level, kind, size = ((index / name).read_text().strip() for name in ("level", "type", "size"))
            sizes[level, kind] = int(size.removesuffix("K")) << 10
    l1, l2 = sizes.get(("1", "Data")), sizes.get(("2", "Unified"))
    return (l1, l2) if l1 and l2 else ()


def available_threads() -> int:
    """The cores that this process may use, or fewer if OMP_NUM_THREADS says so, as it does in joblib's workers."""
    cores = _cores(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None)
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores, int(limit)) if limit.isdecimal() and int(limit) else cores


@cache
def _cores(affinity: int | None) -> int:
    """Within the affinity and a container's quota. A core's second thread would halve the first one's L1 cache."""
    import joblib

    return int(joblib.cpu_count(only_physical_cores=True))
