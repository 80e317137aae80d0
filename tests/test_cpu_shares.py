"""How evenly a step's arithmetic divides among more threads than this machine may have. It is counted, not timed."""

import ctypes
from collections import defaultdict

import numpy as np
import pytest
from support import make_data

import gpubp
from gpubp_kernels.cpu import host
from gpubp_kernels.cpu.host import Target
from gpubp_kernels.cpu.records import CLAIMED, DONE, TRAIN

TARGETS = {"AVX-512": (64, 32), "AVX2": (32, 16)}
STEPS = {
    "default": ([784, 100, 10], 200),
    "medium": ([784, 256, 128, 10], 128),
    "narrow": ([32, 64, 64, 64, 64, 16], 4096),
    "wide": ([784, 2048, 2048, 10], 512),
    "middling": ([54, 203, 77, 7], 50),
    "deep": ([300, 500, 400, 300, 200, 100, 20], 64),
}


def evenness(layers, batch, threads):
    """The slices, and their mean vector FMAs over the sum of the most that any has in each phase."""
    net = gpubp.Network(layers, device="cpu", threads=threads)
    x, y = make_data(net, batch)
    net.fit(x, y, 1, batch)
    (runner,) = (runner for kind, runner in net._engine._runners.items() if kind[0] == TRAIN)
    tickets = runner.memory.slices.view(np.int64).reshape(len(runner.memory.slices), -1)
    work = defaultdict(lambda: np.zeros(len(tickets)))

    @ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))
    def counting_tile(arguments):
        (running,) = np.flatnonzero(tickets[:, CLAIMED // 8] > tickets[:, DONE // 8])
        *_, depth, vectors, rows = arguments[:12]
        work[tickets[running, CLAIMED // 8]][running] += depth * vectors * rows
        return 0

    runner.memory.plan["dense"] = runner.memory.plan["sparse"] = ctypes.cast(counting_tile, ctypes.c_void_p).value
    runner._run_here = lambda: (setattr(runner.job, "alone", True), runner._step(runner._slices))
    net.fit(x, y, 1, batch)
    return len(tickets), sum(map(np.mean, work.values())) / sum(map(np.max, work.values()))


@pytest.mark.parametrize("threads", [8, 16])
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("step", STEPS)
def test_the_work_divides_evenly(monkeypatch, step, target, threads):
    own = host.target(4)
    monkeypatch.setattr(host, "target", lambda item: Target(*TARGETS[target], item, own.machine))
    slices, share = evenness(*STEPS[step], threads)
    assert slices == threads
    assert share >= 0.84  # 784 inputs are 49 cache lines, of which one thread in 16 gets four
