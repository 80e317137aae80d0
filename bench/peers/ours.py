"""gpubp, through its public interface."""

from bench.peers.contestant import Contestant
from bench.workloads import Problem
from gpubp_kernels.backend import HostArray


class Gpubp(Contestant):
    def __init__(self, problem: Problem, device: str, engine: str = "fused") -> None:
        super().__init__(problem)
        self.net = self.workload.network(device, engine)
        self.net.set_parameters(problem.weights, problem.biases)

    def prepare(self, orders: HostArray) -> None:
        self.x, self.y = self.problem.x, self.problem.y

    def train(self, epochs: int) -> None:
        self.costs += self.net.fit(self.x, self.y, epochs, self.workload.batch, self.workload.optimizer).cost
