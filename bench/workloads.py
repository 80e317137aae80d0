"""The named workloads, their targets, and the rows and weights from which every contestant starts."""

import hashlib
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

import gpubp
from gpubp.benchmark.timing import Effort
from gpubp.benchmark.workload import Workload
from gpubp.blueprint import Blueprint
from gpubp.tabular.readers.idx import read_idx
from gpubp_kernels import counters
from gpubp_kernels.backend import HostArray

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # from Debian's dataset-fashion-mnist
CACHE = Path(__file__).parent / ".cache"
TOY_EFFORT = Effort(turns=1, most_units=1)
_PIXELS, _CLASSES = 784, 10


class Named(NamedTuple):
    workload: Workload
    target: float  # times the speed of the best peer
    head_start: int = 3  # epochs trained before the race, so that as many ReLUs are off as in real use
    epochs: int = 1  # in each timed call


_WIDE = Workload((784, 2048, 2048, 10), 512, 8)
CPU = {
    "tiny": Named(Workload((20, 64, 64, 4), 32, 1000), 3),
    "classic": Named(Workload((784, 30, 10), 10, 6000, "sigmoid", optimizer=gpubp.SGD(0.1)), 4),
    "default": Named(Workload((784, 100, 10), 200, 300), 2),
    "medium": Named(Workload((784, 256, 128, 10), 128, 468), 2),
    "narrow": Named(Workload((32, 64, 64, 64, 64, 16), 4096, 64), 1.7),
    "wide": Named(_WIDE, 2, 2),
    "wide-tanh": Named(replace(_WIDE, activation="tanh"), 1.1, 0),
    "xor": Named(Workload((2, 4, 1), 4, 1, "sigmoid", "cross_entropy", gpubp.SGD(0.5)), 2, 0, epochs=10_000),
}
_MEDIUM = Workload((784, 1024, 1024, 10), 1024, 64)
GENTLE = gpubp.Adam(1e-4)  # at the usual rate, layers this wide take wild first steps, and costs drift apart
CUDA = {
    "small": Named(Workload((784, 256, 128, 10), 128, 464), 4),
    "everyday": Named(replace(_MEDIUM, batch=128, steps=464), 2),
    "narrow": Named(Workload((32, 64, 64, 64, 64, 16), 262_144, 16, precision="bf16"), 5),
    "narrow-128": Named(Workload((32, 128, 128, 128, 128, 3), 65_536, 32, precision="bf16"), 2.5),
    "medium-tf32": Named(replace(_MEDIUM, precision="tf32"), 1.5),
    "medium-bf16": Named(replace(_MEDIUM, precision="bf16"), 2),
    "wide": Named(Workload((1024, 4096, 4096, 4096, 1000), 4096, 16, optimizer=GENTLE, precision="bf16"), 1.2),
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

    def first(self, batch: int, steps: int) -> "Problem":
        """The same weights with so many batches: the first of the rows, or new random ones if these are too few."""
        workload = replace(self.workload, batch=batch, steps=steps)
        enough = workload.rows <= len(self.x) or self.source != "random rows"
        x, y = (self.x, self.y) if enough else workload.random_rows()
        return replace(self, workload=workload, x=x[: workload.rows], y=y[: workload.rows])


def toy(workload: Workload) -> Workload:
    layers = tuple(min(width, 64) for width in workload.layers)
    return replace(workload, layers=layers, batch=min(workload.batch, 16), steps=min(workload.steps, 2))


def named_problem(named: Named, images: Path, reuse: bool = False) -> Problem:
    """All of Fashion-MNIST or XOR's truth table if it fits the network, else random rows.

    `reuse` keeps the weights between processes.
    """
    workload = named.workload
    if (workload.layers[0], workload.layers[-1]) == (_PIXELS, _CLASSES):
        source, (x, y) = "Fashion-MNIST", _images(images, workload.dtype)
    elif (workload.layers[0], workload.layers[-1], workload.rows) == (2, 1, 4):
        truth = np.array([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]], workload.dtype)
        source, x, y = "truth table", truth[:, :2].copy(), truth[:, 2:].copy()
    else:
        source, (x, y) = "random rows", workload.random_rows()
    saved = CACHE / f"{hashlib.sha256(repr((workload, named.head_start, source)).encode()).hexdigest()[:16]}.npz"
    if reuse and saved.exists():
        arrays = list(np.load(saved).values())
    else:
        net = workload.network()
        net.fit(x, y, named.head_start, workload.batch, workload.optimizer)
        arrays = [*net.weights, *net.biases]
        if reuse:
            CACHE.mkdir(exist_ok=True)
            np.savez(saved, *arrays)
    depth = len(workload.layers) - 1
    return Problem(workload, x, y, arrays[:depth], arrays[depth:], source)


@cache
def _images(folder: Path, dtype: np.dtype[np.floating]) -> tuple[HostArray, HostArray]:
    x, y = (read_idx(folder / f"train-{part}-ubyte.gz") for part in ("images-idx3", "labels-idx1"))
    return np.divide(x.reshape(len(x), -1), 255, dtype=dtype), y.astype(np.int64)


def row_orders(workload: Workload, epochs: int) -> HostArray:
    """The rows of each step of each epoch, (epochs, steps, batch), as a gpubp network of seed 0 shuffles them.

    Peers follow this order, so that costs can be compared closely. They gather on the clock, but shuffle for free.
    """
    key = Blueprint.checked(workload.layers, workload.activation, workload.cost, None, "float32", 0).key
    orders = np.empty((epochs, workload.rows), np.int32)
    for epoch in range(epochs):
        orders[epoch] = counters.row_order(np.arange(workload.rows), workload.rows, key, epoch)
    return orders.reshape(epochs, workload.steps, workload.batch)
