"""The array engine: `backpropagation` on chunks of rows, and the steps of training, in plain NumPy or CuPy."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpubp_kernels.architecture import Architecture
from gpubp_kernels.backend import Array, HostArray, is_sparse, namespace, on_gpu, to_host
from gpubp_kernels.backpropagation import Backpropagation, Masks, scaled_inputs
from gpubp_kernels.contract import CLIP_EPSILON, Data, Engine, ProcessGroup, Steps, share
from gpubp_kernels.lowering import Goal, Tensor, lower

CHUNK_VALUES = 1 << 22  # activations held at once; more rows than that are taken in chunks


class ArrayEngine(Engine):
    def __init__(self, architecture: Architecture, xp: Any = np) -> None:
        super().__init__(architecture)
        self.xp, self.dtype = xp, architecture.dtype
        self.slots = [xp.zeros(architecture.n_parameters, self.dtype)]

    @np.errstate(all="ignore")  # an overflow shows in the result
    def backpropagate(
        self, data: Data, goal: Goal, masks: Masks | None = None, gradient: Array = None, scale: float = 1.0
    ) -> Backpropagation:
        """One pass over all of `data`. It adds the gradient of `scale * sum(weight * C_x)` to any `gradient`."""
        data = self._move(data)
        done = Backpropagation(self.slots[0], data, masks)
        factor = scale if data.weight is None else scale * data.weight[:, None]
        for stage in lower(self.architecture, goal):
            done.run(stage, gradient, factor)
        return done

    def summed_gradient(self, data: Data, scale: float, masks: Masks | None = None) -> tuple[float, Array]:
        """As `gradient`, but with any dropout, and left on the device."""
        cost, flat, goal = 0.0, self.xp.zeros_like(self.slots[0]), Goal(True, masks.rates if masks else ())
        for first, chunk in self._chunks(data):
            done = self.backpropagate(chunk, goal, masks and masks.rows(first, chunk.x.shape[0]), flat, scale)
            cost += scale * self._total(done.costs, chunk)
        return cost, flat

    @np.errstate(all="ignore")
    def backward(self, data: Data, inputs: bool) -> tuple[Array, Array | None]:
        flat, by_input = self.xp.zeros_like(self.slots[0]), []
        for _, chunk in self._chunks(data):
            done = self.backpropagate(chunk, Goal(backward=True, given=True, inputs=inputs), None, flat)
            if inputs:
                by_input.append(done.by_input if chunk.weight is None else done.by_input * chunk.weight[:, None])
        found = flat, self.xp.concatenate(by_input) if inputs else None
        return found if on_gpu(data.x) else (to_host(found[0]), to_host(found[1]))

    def gradient(self, data: Data, scale: float) -> tuple[float, HostArray]:
        cost, flat = self.summed_gradient(data, scale)
        return cost, to_host(flat)

    @np.errstate(all="ignore")
    def forward(self, data: Data) -> tuple[float, Array]:
        cost = 0.0
        outputs = (self.xp if on_gpu(data.x) else np).empty((data.x.shape[0], self.architecture.sizes[-1]), self.dtype)
        for first, chunk in self._chunks(data):
            done = self.backpropagate(chunk, Goal())
            outputs[first : first + len(done.outputs)] = done.outputs if on_gpu(outputs) else to_host(done.outputs)
            if data.y is not None:
                cost += self._total(done.costs, chunk)
        return cost, outputs

    @np.errstate(all="ignore")
    def train(self, data: Data, steps: Steps) -> HostArray:
        objectives = np.full(len(steps.factors), np.nan)
        for i, batch in enumerate(steps.batches(data.x.shape[0])):
            (scale, penalty), mine = steps.factors[i].tolist(), share(len(batch), steps.group)
            positions = np.arange(mine.start, mine.stop)
            masks = Masks(steps.dropout, steps.key, self.steps, positions) if steps.dropout else None
            cost, g = self.summed_gradient(data.rows(batch[positions]), scale, masks)
            if steps.group:
                cost, g = self._sum_over(steps.group, cost, g)
            if penalty:
                cost += self.penalise(g, penalty)
            if steps.clip:
                g *= min(1.0, steps.clip / (self.norm(g) + CLIP_EPSILON))
            if not (math.isfinite(cost) and self._update(g, steps, i)):
                break
            objectives[i] = len(batch) * cost
        return objectives

    def penalise(self, g: Array, penalty: float) -> float:
        """Add the gradient of `penalty / 2 * sum(W^2)` to `g`, and return that term."""
        weights = self.architecture.penalised(self.slots[0])
        for dw, w in zip(self.architecture.penalised(g), weights, strict=True):
            dw += penalty * w
        return penalty / 2 * sum(map(self._squares, weights))

    def norm(self, g: Array) -> float:
        return math.sqrt(self._squares(g))

    def _sum_over(self, group: ProcessGroup, cost: float, g: Array) -> tuple[float, Array]:
        sums = np.array([cost]), to_host(g)
        for wait in [group.start_all_reduce(values) for values in sums]:
            wait()
        return float(sums[0][0]), self.xp.asarray(sums[1])

    def _update(self, g: Array, steps: Steps, i: int) -> bool:
        finite, *slots = steps.rule.apply(g, self.slots, steps.coefficients[i])
        self.slots, self.steps = slots, self.steps + 1
        return bool(finite.all())

    def read(self, slot: int) -> HostArray:
        return np.array(to_host(self.slots[slot]))

    def write(self, slot: int, flat: HostArray) -> None:
        self.slots[slot] = self.xp.array(flat)

    def reset_moments(self, count: int) -> None:
        self.slots[1:] = [self.xp.zeros_like(self.slots[0]) for _ in range(count)]

    def place(self, data: Data, group: ProcessGroup | None = None) -> Data:
        data = data if group or is_sparse(data.x) else self._move(data)
        self.check_inputs(data, group)
        return data

    def check_inputs(self, data: Data, group: ProcessGroup | None) -> None:
        mine = share(data.x.shape[0], group)
        for _, chunk in self._chunks(data.rows(slice(mine.start, mine.stop)) if group else data):
            scaled_inputs(chunk, self.dtype)

    def _chunks(self, data: Data) -> Iterator[tuple[int, Data]]:
        rows = max(1, CHUNK_VALUES // sum(self.architecture.sizes))
        for first in range(0, data.x.shape[0], rows):
            yield first, self._move(data.rows(slice(first, first + rows)))

    def _move(self, data: Data) -> Data:
        x, y, weight = (
            array if array is None else to_host(array) if self.xp is np else self.xp.asarray(array)
            for array in (data.x.toarray() if is_sparse(data.x) else data.x, data.y, data.weight)
        )
        return data._replace(x=x, y=y, weight=weight)

    @np.errstate(all="ignore")
    def _total(self, costs: Array, data: Data) -> float:
        return float((costs if data.weight is None else costs * data.weight).sum(dtype=np.float64))

    def _squares(self, array: Array) -> float:
        return float(self.xp.square(array, dtype=np.float64).sum())


def trace_rows(architecture: Architecture, flat: HostArray, data: Data) -> tuple[list[Array], list[Array], Array]:
    """Each row's a[0..L], delta[1..L] and dC_x/dx, computed where `data.x` lies. All is stored, so nothing is fused."""
    engine = ArrayEngine(architecture, namespace(data.x))
    engine.write(0, flat)
    done = engine.backpropagate(data, Goal(backward=True, inputs=True))
    a, deltas = (
        [done.values[Tensor(role, layer, width)].copy() for layer, width in enumerate(architecture.sizes)]
        for role in ("a", "delta")
    )
    return [*a[:-1], done.outputs.copy()], deltas[1:], done.by_input
