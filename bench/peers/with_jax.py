"""JAX: `jit` around `lax.scan` over an epoch, with the parameters and moments donated."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import gpubp
from bench.peers.contestant import Contestant
from bench.workloads import Problem
from gpubp.optimizers import Optimizer
from gpubp_kernels.backend import HostArray

_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "identity": lambda z: z,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "leaky_relu": jax.nn.leaky_relu,
    "elu": jax.nn.elu,
    "selu": jax.nn.selu,
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
    "softplus": jax.nn.softplus,
    "sine": jnp.sin,
    "exp": jnp.exp,
    "softmax": jax.nn.softmax,
}


def _log_likelihood(z: Any, y: Any) -> Any:
    return -jax.nn.log_softmax(z) * jax.nn.one_hot(y, z.shape[1], dtype=z.dtype)


# The terms of a cost, from z[L] under the cost's default output.
_COSTS: dict[str, Callable[[Any, Any], Any]] = {
    "quadratic": lambda z, y: 0.5 * (z - y) ** 2,
    "cross_entropy": lambda z, y: jax.nn.softplus(z) - y * z,
    "log_likelihood": _log_likelihood,
    "kl_divergence": _log_likelihood,  # the same, where targets are classes
    "hinge": lambda z, y: jax.nn.relu(1 - y * z),
    "absolute": lambda z, y: jnp.abs(z - y),
    "huber": lambda z, y: jnp.where(jnp.abs(z - y) < 1, 0.5 * (z - y) ** 2, jnp.abs(z - y) - 0.5),
    "poisson": lambda z, y: jnp.exp(z) - y * z,
}


def _update(optimizer: Optimizer, w: Any, g: Any, moments: list[Any], t: Any) -> list[Any]:
    """The new w and moments, by PyTorch's definitions."""
    lr = optimizer.lr
    if isinstance(optimizer, gpubp.Adam):
        beta1, beta2 = optimizer.betas
        mean, square = beta1 * moments[0] + (1 - beta1) * g, beta2 * moments[1] + (1 - beta2) * g * g
        w = w * (1 - lr * optimizer.weight_decay) if isinstance(optimizer, gpubp.AdamW) else w
        root = jnp.sqrt(1 - beta2**t)
        return [w - lr * root / (1 - beta1**t) * mean / (jnp.sqrt(square) + optimizer.eps * root), mean, square]
    if isinstance(optimizer, gpubp.RMSprop):
        square = optimizer.alpha * moments[0] + (1 - optimizer.alpha) * g * g
        return [w - lr * g / (jnp.sqrt(square) + optimizer.eps), square]
    assert isinstance(optimizer, gpubp.SGD)
    if not optimizer.momentum:
        return [w - lr * g]
    velocity = optimizer.momentum * moments[0] + g
    return [w - lr * (g + optimizer.momentum * velocity if optimizer.nesterov else velocity), velocity]


class Jax(Contestant):
    """`transposed` stores weights as (n_out, n_in). `eigen` takes CPU products from Eigen instead of YNNPACK.

    Each of the two is the fastest for some shapes. `unroll` puts several steps in one turn of the loop.
    """

    def __init__(
        self, problem: Problem, device: str, transposed: bool = False, eigen: bool = False, unroll: int = 1
    ) -> None:
        super().__init__(problem)
        jax.config.update("jax_enable_x64", self.workload.precision == "float64")
        self.device = jax.devices(device)[0]
        self.operand = jnp.bfloat16 if self.workload.precision == "bf16" else self.workload.dtype
        # On a GPU, the default precision of a float32 product is TF32.
        self.precision = "highest" if self.workload.precision == "float32" and device != "cpu" else None
        pairs = zip(problem.weights, problem.biases, strict=True)
        arrays = [array for w, b in pairs for array in (w if transposed else w.T, b)]
        moments = len(self.workload.optimizer.moments)
        slots = [[array.copy(), *(np.zeros(array.shape, array.dtype) for _ in range(moments))] for array in arrays]
        self.state = self._put((slots, np.zeros((), self.workload.dtype)))
        self.unroll, self.contraction = unroll, (((1,), (int(transposed),)), ((), ()))
        options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512} if device == "cpu" else {}
        options |= {"xla_cpu_experimental_ynn_fusion_type": ""} if eigen else {}
        self.jit = partial(jax.jit, compiler_options=options)
        self.epoch = self.jit(self._epoch, donate_argnums=0)

    def _put(self, arrays: Any) -> Any:
        return jax.block_until_ready(jax.device_put(arrays, self.device))

    def _z(self, parameters: list[Any], a: Any) -> Any:
        for layer in range(0, len(parameters), 2):
            w, b = (array.astype(self.operand) for array in parameters[layer : layer + 2])
            a = _ACTIVATIONS[self.workload.activation](a) if layer else a
            a = jax.lax.dot_general(a, w, self.contraction, self.precision) + b
        return a.astype(self.workload.dtype)

    def _cost(self, parameters: list[Any], x: Any, y: Any) -> Any:
        return _COSTS[self.workload.cost](self._z(parameters, x), y).sum() / len(x)

    def _step(self, state: Any, x: Any, y: Any) -> tuple[Any, Any]:
        slots, t = state[0], state[1] + 1
        cost, gradients = jax.value_and_grad(self._cost)([slot[0] for slot in slots], x, y)
        optimizer = self.workload.optimizer
        return ([_update(optimizer, w, g, rest, t) for (w, *rest), g in zip(slots, gradients, strict=True)], t), cost

    def _epoch(self, state: Any, x: Any, y: Any, order: Any) -> tuple[Any, Any]:
        if len(order) == 1:  # a full batch needs no gathering
            return self._step(state, x, y)

        def step(state: Any, rows: Any) -> tuple[Any, Any]:
            return self._step(state, *(array.at[rows].get(mode="promise_in_bounds") for array in (x, y)))

        state, costs = jax.lax.scan(step, state, order, unroll=self.unroll)
        return state, costs.mean()

    def prepare(self, orders: HostArray) -> None:
        x = self.problem.x.astype(self.operand, copy=False)
        self.x, self.y, self.orders = self._put((x, self.problem.y, list(orders.view(np.uint32))))

    def train(self, epochs: int) -> None:
        costs = []
        for epoch in range(len(self.costs), len(self.costs) + epochs):
            self.state, cost = self.epoch(self.state, self.x, self.y, self.orders[epoch])
            costs.append(cost)
        jax.block_until_ready(self.state)
        self.costs += map(float, costs)
