"""The processor's arithmetic limit, measured by FMAs that touch no memory."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import DTypeLike

from gpubp_kernels.cpu import compiler, host
from gpubp_kernels.cpu.memory import address
from gpubp_kernels.cpu.vector import Value, Variable, Writer

_ROUNDS, _TRIES = 10_000_000, 5


def _chains(target: host.Target) -> int:
    return 3 * target.registers // 4


def fma_loop(k: Writer, *, rounds: Value) -> Value:
    x = 1 / rounds.to(k.real).broadcast()
    sums = [Variable(k.full(i)) for i in range(_chains(k.target))]
    with k.loop(rounds):
        for total in sums:
            total.value = total.value.fma(x, x)
    return (sum((total.value for total in sums), x) > 1).pack()


def flops(dtype: DTypeLike, threads: int | None = None) -> float:
    """Floating-point operations per second on that many threads, at best of a few tries."""
    target, threads = host.target(np.dtype(dtype).itemsize), threads or host.available_threads()
    loop, arguments = compiler.as_function(compiler.kernel(fma_loop, target)), np.array([_ROUNDS], np.int64)
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_TRIES):
            began = time.perf_counter()
            list(pool.map(loop, [address(arguments)] * threads))
            times.append(time.perf_counter() - began)
    return 2 * target.lanes * _chains(target) * _ROUNDS * threads / min(times)
