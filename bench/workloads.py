"""The named workloads, their targets, and the rows and weights from which every contestant starts."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

import gpubp
from gpubp.benchmark.workload import Workload
from gpubp.blueprint import Blueprint
from gpubp_kernels import counters
from gpubp_kernels.backend import HostArray

CACHE = Path(__file__).parent / ".cache"


class Named(NamedTuple):
    workload: Workload
    target: float  # times the speed of the best peer
    head_start: int = 3  # epochs trained before the race, so that as many ReLUs are off as in real use


_WIDE = Workload((784, 2048, 2048, 10), 512, 16)
CPU = {
    "tiny": Named(Workload((20, 64, 64, 4), 32, 1000), 3),
    "classic": Named(Workload((784, 30, 10), 10, 6000, "sigmoid", optimizer=gpubp.SGD(0.1)), 5),
    "default": Named(Workload((784, 100, 10), 200, 300), 2),
    "medium": Named(Workload((784, 256, 128, 10), 128, 468), 2),
    "narrow": Named(Workload((32, 64, 64, 64, 64, 16), 4096, 64), 1.6),
    "wide": Named(_WIDE, 1.7, 2),
    "wide-tanh": Named(replace(_WIDE, activation="tanh"), 1, 0),
}


@dataclass(frozen=True)
class Problem:
    workload: Workload
    x: HostArray
    y: HostArray
    weights: list[HostArray]
    biases: list[HostArray]
    source: str = "random rows"

    @staticmethod
    def of(workload: Workload, rows: tuple[HostArray, HostArray] | None = None) -> "Problem":
        """With gpubp's initial weights."""
        net = workload.network(engine="array")
        return Problem(workload, *(rows or workload.random_rows()), net.weights, net.biases)


def named_problem(named: Named, reuse: bool = False) -> Problem:
    """`reuse` keeps the trained weights between runs."""
    workload = named.workload
    source, (x, y) = "random rows", workload.random_rows()
    saved = CACHE / f"{hashlib.sha256(repr((named, source)).encode()).hexdigest()[:16]}.safetensors"
    if reuse and saved.exists():
        net = gpubp.load(saved, "cpu")
    else:
        net = workload.network()
        net.fit(x, y, named.head_start, workload.batch, workload.optimizer)
        if reuse:
            CACHE.mkdir(exist_ok=True)
            net.save(saved)
    return Problem(workload, x[: workload.rows], y[: workload.rows], net.weights, net.biases, source)


def row_orders(workload: Workload, epochs: int) -> HostArray:
    """The rows of each step of each epoch, (epochs, steps, batch), as a gpubp network of seed 0 shuffles them.

    Peers follow this order, so that costs can be compared closely. They gather on the clock, but shuffle for free.
    """
    key = Blueprint.checked(workload.layers, workload.activation, workload.cost, None, "float32", 0).key
    orders = np.empty((epochs, workload.rows), np.int32)
    for epoch in range(epochs):
        orders[epoch] = counters.row_order(np.arange(workload.rows), workload.rows, key, epoch)
    return orders.reshape(epochs, workload.steps, workload.batch)
