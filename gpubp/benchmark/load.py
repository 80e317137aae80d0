"""Whether other work is using the CPU, which would make any time taken now too long."""

import hashlib
import time
from concurrent.futures import ThreadPoolExecutor

from gpubp_kernels.cpu import host

_PROBE_SECONDS, _PROBES = 0.05, 3
_IDLE_SHARE = 0.85
_BLOCK = bytes(1 << 19)


def _spin(deadline: float) -> None:
    while time.perf_counter() < deadline:
        hashlib.sha256(_BLOCK)  # which releases the GIL


def free_share() -> float:
    """The share of its cores' time that this process is given when it asks for all of it."""
    threads = host.available_threads()
    began, used = time.perf_counter(), time.process_time()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(_spin, [began + _PROBE_SECONDS] * threads))
    return (time.process_time() - used) / (threads * (time.perf_counter() - began))


def busy() -> bool:
    """Only if every probe is short of time: one can meet a passing task, or threads that start on the same core."""
    return all(free_share() < _IDLE_SHARE for _ in range(_PROBES))
