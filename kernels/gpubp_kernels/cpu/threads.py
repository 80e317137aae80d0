"""The helper threads, which sleep between calls."""

import ctypes
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

from gpubp_kernels.cpu.plan import MAX_THREADS

Entry = Callable[[int], int]


@cache
def as_function(address: int) -> Entry:
    """Compiled code as a Python function, which releases the GIL while it runs."""
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address)


def run_together(function: Entry, arguments: Sequence[int]) -> None:
    """Call `function` on each argument at once. The first call, made in this thread, can do all the work alone."""
    helpers = []
    try:
        for argument in arguments[1:]:
            helpers.append(_pool().submit(function, argument))
    finally:  # even after Ctrl-C, the job is done and nobody is left in its memory
        function(arguments[0])
        wait([helper for helper in helpers if not helper.cancel()])


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="gpubp")


@cache
def yield_address() -> int:
    """The operating system's function that offers this core to another thread."""
    if sys.platform == "win32":
        return ctypes.cast(ctypes.windll.kernel32.SwitchToThread, ctypes.c_void_p).value or 0
    return ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # threads do not survive a fork
