"""What every contestant does."""

from collections.abc import Sequence
from typing import Any

from bench.workloads import Problem
from gpubp_kernels.backend import HostArray

Batches = Sequence[tuple[HostArray, HostArray]]


class UnsupportedError(Exception):
    """The library has no way to do this work."""


class Contestant:
    """One library's network, with the problem's initial weights. Calls return only when their work is done."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.workload = problem, problem.workload
        self.costs: list[float] = []  # for each epoch so far, the mean of the rows' costs before their steps

    def put(self, array: HostArray) -> Any:
        """`array` as this library reads it fastest, on its device."""
        return array

    def prepare(self, orders: HostArray) -> None:
        """Put the problem's rows, and their `row_orders`, where training will read them."""
        self.x, self.y = self.put(self.problem.x), self.put(self.problem.y)
        self.orders: Any = orders

    def coming(self, epochs: int) -> list[Any]:
        """The orders of the next epochs. When they run out, they start again."""
        return [self.orders[(len(self.costs) + i) % len(self.orders)] for i in range(epochs)]

    def train(self, epochs: int) -> None:
        """Carry on, and add to `costs`."""
        raise UnsupportedError

    def train_long(self, epochs: int) -> None:
        """`train` on one full batch, for a number of epochs that a library may compile for."""
        self.train(epochs)

    def stream(self, batches: Batches) -> None:
        """An epoch of one call for each batch, which arrives as NumPy arrays."""
        raise UnsupportedError

    # These take NumPy arrays or what `put` gave.

    def predict(self, x: Any) -> HostArray:
        raise UnsupportedError

    def evaluate(self, x: Any, y: Any) -> list[Any]:
        """The cost and the accuracy."""
        raise UnsupportedError

    def gradients(self, x: Any, y: Any) -> list[HostArray]:
        """dC/dW[1], dC/db[1], dC/dW[2], ..., shaped as gpubp shapes them."""
        raise UnsupportedError
