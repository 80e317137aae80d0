"""JAX: `jit` around `lax.scan` over an epoch, with the parameters and moments donated."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import gpubp
from bench import isa
from bench.peers.contestant import Batches, Contestant
from bench.workloads import Problem
from gpubp.costs import as_cost
from gpubp.optimizers import Optimizer
from gpubp_kernels.backend import HostArray

_ONE_GRAPH = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE",
    "xla_gpu_command_buffer_unroll_loops": True,
    "xla_gpu_graph_min_graph_size": 1,
}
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
    """`transposed` stores weights as (n_out, n_in). `eigen` takes CPU matmuls from Eigen instead of YNNPACK.

    Each of the two is the fastest for some shapes. `graph` makes the whole loop one CUDA graph.
    """

    def __init__(
        self, problem: Problem, device: str, transposed: bool = False, eigen: bool = False, graph: bool = False
    ) -> None:
        super().__init__(problem)
        jax.config.update("jax_enable_x64", self.workload.precision == "float64")
        self.device = jax.devices(device)[0]
        self.operand = jnp.bfloat16 if self.workload.precision == "bf16" else self.workload.dtype
        # On a GPU, the default precision of a float32 matmul is TF32.
        self.precision = "highest" if self.workload.precision == "float32" and device != "cpu" else None
        pairs = zip(problem.weights, problem.biases, strict=True)
        arrays = [array for w, b in pairs for array in (w if transposed else w.T, b)]
        moments = len(self.workload.optimizer.moments)
        slots = [[array.copy(), *(np.zeros(array.shape, array.dtype) for _ in range(moments))] for array in arrays]
        self.state = self._put((slots, np.zeros((), self.workload.dtype)))
        self.transposed = transposed
        width = 256 if isa.held() else 512
        options: dict[str, Any] = {"xla_cpu_prefer_vector_width": width} if device == "cpu" else {}
        options |= {"xla_cpu_experimental_ynn_fusion_type": ""} if eigen else {}
        options |= _ONE_GRAPH if graph else {}
        jit = partial(jax.jit, compiler_options=options)
        self.epoch, self.tally = jit(self._epoch, donate_argnums=0), jit(self._tally, donate_argnums=(0, 1))
        self.epochs = jit(self._epochs, donate_argnums=0, static_argnums=3)
        self.outputs, self.scores, self.gradient = jit(self._outputs), jit(self._scores), jit(jax.grad(self._cost))

    @cached_property
    def parameters(self) -> list[Any]:
        """For the calls that do not train, and that no training follows."""
        return [slot[0] for slot in self.state[0]]

    def _put(self, arrays: Any) -> Any:
        return jax.block_until_ready(jax.device_put(arrays, self.device))

    def _z(self, parameters: list[Any], a: Any) -> Any:
        for layer in range(0, len(parameters), 2):
            w, b = (array.astype(self.operand) for array in parameters[layer : layer + 2])
            a = _ACTIVATIONS[self.workload.activation](a) if layer else a
            a = jax.lax.dot_general(a, w, (((1,), (int(self.transposed),)), ((), ())), self.precision) + b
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

        state, costs = jax.lax.scan(step, state, order)
        return state, costs.mean()

    def _epochs(self, state: Any, x: Any, y: Any, epochs: int) -> Any:
        return jax.lax.scan(lambda state, _: self._step(state, x, y), state, length=epochs)

    def _tally(self, state: Any, total: Any, x: Any, y: Any) -> tuple[Any, Any]:
        state, cost = self._step(state, x, y)
        return state, total + cost

    def _outputs(self, parameters: list[Any], x: Any) -> Any:
        return _ACTIVATIONS[as_cost(self.workload.cost).output.name](self._z(parameters, x))

    def _scores(self, parameters: list[Any], x: Any, y: Any) -> Any:
        z = self._z(parameters, x)
        return jnp.stack([_COSTS[self.workload.cost](z, y).sum() / len(x), (z.argmax(axis=1) == y).mean()])

    def put(self, array: HostArray) -> Any:
        return self._put(array.astype(self.operand, copy=False) if array is self.problem.x else array)

    def prepare(self, orders: HostArray) -> None:
        super().prepare(orders)
        self.orders = self._put(list(orders.view(np.uint32)))

    def train(self, epochs: int) -> None:
        costs = []
        for order in self.coming(epochs):
            self.state, cost = self.epoch(self.state, self.x, self.y, order)
            costs.append(cost)
        jax.block_until_ready(self.state)
        self.costs += map(float, costs)

    def train_long(self, epochs: int) -> None:
        self.state, costs = self.epochs(self.state, self.x, self.y, epochs)
        self.costs += np.asarray(costs).tolist()

    def stream(self, batches: Batches) -> None:
        total = self._put(np.zeros((), self.workload.dtype))
        for x, y in batches:
            self.state, total = self.tally(self.state, total, x, y)
        self.costs.append(float(total) / len(batches))

    def predict(self, x: Any) -> HostArray:
        return np.asarray(self.outputs(self.parameters, x))

    def evaluate(self, x: Any, y: Any) -> list[Any]:
        return list(np.asarray(self.scores(self.parameters, x, y)))

    def gradients(self, x: Any, y: Any) -> list[HostArray]:
        return [np.asarray(g) if self.transposed else np.asarray(g).T for g in self.gradient(self.parameters, x, y)]
