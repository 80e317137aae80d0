"""Trying a plan out on made-up weights and rows, in the memory of the network that is about to use it.

On a user's own, a gradient near a minimum is mostly rounding, and the choice of plan would depend on when a run was
resumed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from gpubp_kernels.architecture import Architecture, Rowwise
from gpubp_kernels.backend import HostArray, is_sparse
from gpubp_kernels.contract import Data, Steps
from gpubp_kernels.cuda.interrupts import uninterrupted
from gpubp_kernels.cuda.state import DeviceState
from gpubp_kernels.cuda.work import Work
from gpubp_kernels.formulas import UpdateRule

_PERIOD = 100_003  # so many values are drawn, and then repeated. As it is prime, no two rows near each other are alike
_OPTIMIZER_STEP = 10


class Form(NamedTuple):
    """How rows are stored, as far as kernels care."""

    dtype: str
    scaled: bool
    sparse: bool
    dense_targets: bool

    @staticmethod
    def of(data: Data) -> "Form":
        dense_targets = data.y is not None and data.y.ndim == 2
        return Form(data.x.dtype.char, data.scaling is not None, is_sparse(data.x), dense_targets)


class Task(NamedTuple):
    """All that decides which kernels a call runs. Without a `rule`, it is a sweep for outputs or for a gradient."""

    work: Work
    form: Form
    rule: UpdateRule | None = None
    clip: bool = False
    stores: bool = True  # whether results may go to memory a chunk at a time: in sweeps, tall batches, or among ranks

    def without_rates(self) -> "Task":
        """Kernels are compiled for which layers drop units, and take the rates as data."""
        goal = self.work.goal._replace(dropout=tuple(float(rate > 0) for rate in self.work.goal.dropout))
        return self._replace(work=self.work._replace(goal=goal))


@contextmanager
def borrowed(state: DeviceState) -> Iterator[None]:
    """The block may do what it likes with the slots. They wait on the host, and stay there if it crashes the GPU."""
    saved, steps = [slot.get() for slot in state.slots], state.steps
    try:
        state.steps_before_trial = steps
        yield
    finally:
        if state.crashed:
            state.rescued = saved
        else:
            with uninterrupted():
                state.catch_up()
                for slot, values in enumerate(saved):
                    state.send(values, state.slots[slot])
                state.steps = state.launched = steps
                state.steps_before_trial, state.rounded_is_current = None, False
                state.settle()


def uniform(rng: np.random.Generator, low: float, high: float, shape: tuple[int, ...], dtype: Any) -> HostArray:
    return np.resize(rng.uniform(low, high, min(int(np.prod(shape)), _PERIOD)).astype(dtype), shape)


def parameters(architecture: Architecture, rng: np.random.Generator, size: float = 1.0) -> HostArray:
    """With a `size` of 1, activations keep a size of about 1."""
    flat = uniform(rng, -0.1 * size, 0.1 * size, (architecture.n_parameters,), architecture.dtype)
    for w in architecture.split(flat)[0]:
        w *= 20 / np.sqrt(w.shape[1])
    for operation, blocks in zip(architecture.operations, architecture.operation_blocks, strict=True):
        vectors = operation.vectors if isinstance(operation, Rowwise) else ()
        for block, (_, initial) in zip(blocks, vectors, strict=False):
            block.bias.view(flat)[:] += initial
    return flat


def rows(architecture: Architecture, form: Form, count: int, rng: np.random.Generator) -> Data:
    """Targets suit any cost. Half of them are of one class, so that the rows' gradients do not cancel."""
    n_in, n_out = architecture.sizes[0], architecture.sizes[-1]
    x = uniform(rng, *((0, 3) if form.dtype == "B" else (-1, 1)), (count, n_in), form.dtype)
    y = rng.integers(n_out, size=count) * rng.integers(2, size=count)
    if form.dense_targets:
        labels, y = y, np.zeros((count, n_out), architecture.dtype)
        y[np.arange(count), labels] = rng.uniform(0.5, 1, count)
    scaling = np.stack([rng.uniform(-0.2, 0.2, n_in), rng.uniform(0.5, 1.5, n_in)]) if form.scaled else None
    if form.sparse:
        import scipy.sparse

        x = scipy.sparse.csr_array(x * (abs(x) > 0.5))
    return Data(x, y, scaling=scaling)


def steps(rule: UpdateRule, work: Work, count: int, batch: int, rate: float, penalty: float, clip: float) -> Steps:
    """Shuffled steps down the sum of their rows' costs."""
    coefficients = rule.table(np.full(count, _OPTIMIZER_STEP), np.array(rate))
    return Steps(rule, coefficients, np.tile([1.0, penalty], (count, 1)), 0, batch, 1, 1, work.goal.dropout, clip)
