"""What every contestant does."""

from abc import ABC, abstractmethod

from bench.workloads import Problem
from gpubp_kernels.backend import HostArray


class UnsupportedError(Exception):
    """The library has no way to do this work."""


class Contestant(ABC):
    """One library's network, with the problem's initial weights. Calls return only when their work is done."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.workload = problem, problem.workload
        self.costs: list[float] = []  # for each epoch so far, the mean of the rows' costs before their steps

    @abstractmethod
    def prepare(self, orders: HostArray) -> None:
        """Put the problem's rows, and the `row_orders` of all the epochs to come, where training will read them."""

    @abstractmethod
    def train(self, epochs: int) -> None:
        """Carry on, and add to `costs`."""
