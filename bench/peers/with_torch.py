"""PyTorch with its fused optimizers: eager or compiled."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch
from torch.nn import functional as F

import gpubp
from bench.peers.contestant import Contestant
from bench.workloads import Problem
from gpubp_kernels.backend import HostArray

_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "identity": lambda z: z,
    "sigmoid": torch.sigmoid_,
    "tanh": torch.tanh_,
    "relu": torch.relu_,
    "leaky_relu": F.leaky_relu_,
    "elu": F.elu_,
    "selu": F.selu_,
    "gelu": lambda z: F.gelu(z, approximate="tanh"),
    "silu": F.silu,
    "softplus": F.softplus,
    "sine": torch.sin,
    "exp": torch.exp,
    "softmax": lambda z: torch.softmax(z, 1),
}


def _log_likelihood(z: Any, y: Any) -> Any:
    if z.is_cuda:  # there, the reducing form of this cost runs in a single block
        return F.cross_entropy(z, y, reduction="none").mean()
    return F.cross_entropy(z, y)


# A batch's mean cost, from z[L] under the cost's default output.
_COSTS: dict[str, Callable[[Any, Any], Any]] = {
    "quadratic": lambda z, y: F.mse_loss(z, y, reduction="sum") / (2 * len(z)),
    "cross_entropy": lambda z, y: F.binary_cross_entropy_with_logits(z, y, reduction="sum") / len(z),
    "log_likelihood": _log_likelihood,
    "kl_divergence": _log_likelihood,  # the same, where targets are classes
    "hinge": lambda z, y: torch.relu(1 - y * z).sum() / len(z),
    "absolute": lambda z, y: F.l1_loss(z, y, reduction="sum") / len(z),
    "huber": lambda z, y: F.huber_loss(z, y, reduction="sum") / len(z),
    "poisson": lambda z, y: F.poisson_nll_loss(z, y, reduction="sum") / len(z),
}


@contextmanager
def _flushing_denormals() -> Iterator[None]:
    """Adam's moments for dead units decay into denormals, which many CPUs are slow at."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


class Torch(Contestant):
    def __init__(self, problem: Problem, device: str, compiled: bool = False) -> None:
        super().__init__(problem)
        self.device, self.compiled = torch.device(device), compiled
        self.bf16 = self.workload.precision == "bf16"
        self.parameters = [
            torch.tensor(array, device=self.device, requires_grad=True)
            for pair in zip(problem.weights, problem.biases, strict=True)
            for array in pair
        ]
        self.optimizer = self._optimizer()
        self.total = torch.zeros((), dtype=self.parameters[0].dtype, device=self.device)
        if compiled:
            torch.compiler.reset()  # earlier races' shapes count towards its limit on recompilation
        self.batch_cost = self._compile(self._batch_cost)

    def _compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function, fullgraph=True, dynamic=False) if self.compiled else function

    def _optimizer(self, **settings: Any) -> Any:
        ours = self.workload.optimizer
        settings["foreach" if isinstance(ours, gpubp.RMSprop) else "fused"] = True  # RMSprop has no fused form
        return getattr(torch.optim, type(ours).__name__)(self.parameters, **asdict(ours), **settings)

    def _z(self, a: Any) -> Any:
        for layer in range(0, len(self.parameters), 2):
            w, b = self.parameters[layer : layer + 2]
            w, b = (w.bfloat16(), b.bfloat16()) if self.bf16 else (w, b)
            a = F.linear(_ACTIVATIONS[self.workload.activation](a) if layer else a, w, b)
        return a.float() if self.bf16 else a

    def _cost(self, x: Any, y: Any) -> Any:
        return _COSTS[self.workload.cost](self._z(x), y)

    def _batch_cost(self, rows: Any) -> Any:
        if self.workload.steps == 1:  # a full batch needs no gathering
            return self._cost(self.x, self.y)
        return self._cost(self.x.index_select(0, rows), self.y.index_select(0, rows))

    def _descend(self, cost: Any) -> None:
        cost.backward()
        self.optimizer.step()
        self.total += cost.detach()
        for parameter in self.parameters:
            parameter.grad = None

    def _epoch(self, order: Any) -> None:
        for rows in order:
            self._descend(self.batch_cost(rows))

    def prepare(self, orders: HostArray) -> None:
        x, self.y, self.orders = (torch.from_numpy(a).to(self.device) for a in (self.problem.x, self.problem.y, orders))
        self.x = x.bfloat16() if self.bf16 else x

    def train(self, epochs: int) -> None:
        totals = []
        with _flushing_denormals():
            for epoch in range(len(self.costs), len(self.costs) + epochs):
                self.total.zero_()
                self._epoch(self.orders[epoch])
                totals.append(self.total.clone())
        self.costs += [total.item() / self.workload.steps for total in totals]
