"""Comparing a plan with the array engine on the host, before a GPU first uses it for some task.

The plan gets as many rows as the task will give it, so its blocks take as many tiles. All but a few of the rows weigh
nothing, and the array engine computes only those few. The tolerance is measured: it is a multiple of how far the array
engine's own results move when the weights are disturbed by a few roundings of the plan's precision.

There are two kinds of case. In a calm one, large biases keep every unit far from 0, where ReLU has its kink, and there
is no penalty and no earlier moment to hide a small gradient: so the tolerance is close. In a lively one units switch
from row to row, and a rounding that flips one moves a gradient far: it is there to find values that are misplaced.
"""

from collections.abc import Collection, Iterator
from functools import partial

import numpy as np

from gpubp_kernels.array_engine import ArrayEngine
from gpubp_kernels.backend import HostArray
from gpubp_kernels.backpropagation import Masks
from gpubp_kernels.contract import CLIP_EPSILON, Data, Steps
from gpubp_kernels.cuda import sweeps, trial
from gpubp_kernels.cuda.choice import TENSOR_PLANS
from gpubp_kernels.cuda.executor import Executor
from gpubp_kernels.cuda.feed import feed_for
from gpubp_kernels.cuda.state import DeviceState
from gpubp_kernels.cuda.trainer import Trainer
from gpubp_kernels.cuda.trial import Task
from gpubp_kernels.lowering import DenseForward

Results = dict[str, HostArray]

_LIVE_ROWS, _LAST_ROWS = 96, 8  # drawn from the whole batch, and taken from its end
_SAMPLE = 1 << 14  # values of a larger array that are compared
_TRIES = 4  # a layer of two or three ReLUs can hang on one rounding; a fault shows with any values
_DISTURBANCES, _MARGIN = 2, 3
_TENSOR_ROUNDING = {"bf16": 2.0**-8, "tf32": 2.0**-10}  # the largest relative error of an operand
_RATE, _PENALTY, _EARLIER_STEPS = 0.01, 0.01, 5
_COPY, _BY_INPUT = "the bf16 copy of ", "the gradient by the inputs"
_WEIGHT_SIZES = (1, 1 / 4, 1 / 32)  # the smaller ones are for formulas that overflow
_FLUSHED = 1e-30  # far above all that flushing denormals to zero can lose


def fault(executor: Executor, task: Task, heights: Collection[int]) -> str | None:
    """What is wrong with the plan's results on its capacity and on the least of `heights`, if anything.

    It needs the network's slots to be `trial.borrowed`.
    """
    capacity, least = task.work.capacity, min(heights, default=1)
    tall, short = (capacity + least,) * 2 if task.stores else (capacity, least)
    for rows, calm in dict.fromkeys([(tall, task.work.goal.backward), (tall, False), (short, False)]):
        for seed in range(_TRIES):
            case = partial(_Case, executor, task, rows, calm, seed)
            if not (found := case().fault()):
                break
            if case().fault() != found:
                return "its results differ from run to run"
        else:
            return found
    return (
        None
        if _Case(executor, task, tall, task.work.goal.backward, 0).repeats()
        else "a graph of it gives other results"
    )


def scan_fault(state: DeviceState) -> str | None:
    """What is wrong with the test for inputs that are not finite, if anything."""
    for last in (1, np.inf):
        x = np.ones((2, state.architecture.sizes[0]), np.float32)
        x[-1, -1] = last
        if sweeps.is_finite(state, feed_for(state, Data(x)), range(len(x))) != np.isfinite(last):
            return f"it misjudges an input of {last}"
    return None


class _Case:
    """One batch of made-up rows."""

    def __init__(self, executor: Executor, task: Task, rows: int, calm: bool, seed: int) -> None:
        self._executor, self._task, self._state, self._calm = executor, task, executor.plan.state, calm
        self._rng = rng = np.random.default_rng(seed)
        self._architecture = architecture = self._state.architecture
        self._penalty = 0.0 if calm else _PENALTY
        self._steps = trial.steps(task.rule, task.work, 1, rows, _RATE, self._penalty, 0.0) if task.rule else None
        self._positions = np.union1d(rng.integers(rows, size=_LIVE_ROWS), np.arange(max(0, rows - _LAST_ROWS), rows))
        self._live = next(self._steps.batches(rows))[self._positions] if self._steps else self._positions
        self._data = trial.rows(architecture, task.form, rows, rng)._replace(weight=np.zeros(rows, architecture.dtype))
        self._data.weight[self._live] = rng.uniform(0.5, 1.5, len(self._live))
        self._samples = dict(self._sampled())
        n_moments = len(task.rule.moments) if task.rule else 0
        self._moments = rng.uniform(0.5, 1.5, (n_moments, 101)).astype(architecture.dtype) * (not calm)  # repeated
        self._epsilon = float(np.finfo(architecture.dtype).eps)
        self._rounding = self._epsilon * np.sqrt(max(architecture.sizes) + _LIVE_ROWS)  # of a sum, as a random walk
        if executor.name in TENSOR_PLANS:
            self._rounding = max(self._rounding, _TENSOR_ROUNDING.get(architecture.precision, 0))

    def _sampled(self) -> Iterator[tuple[str, HostArray]]:
        """The places in a slot that are compared, for each array by its name."""
        for parameter in self._architecture.parameters:
            size = parameter.end - parameter.offset
            places = np.arange(size) if size <= _SAMPLE else self._rng.integers(size, size=_SAMPLE)
            yield parameter.name, parameter.offset + places

    @np.errstate(all="ignore")
    def fault(self) -> str | None:
        for size in _WEIGHT_SIZES:
            flat = self._parameters(size)
            exact, norm = self._by_arrays(flat)
            if np.isfinite(norm) and all(np.isfinite(values).all() for values in exact.values()):
                break
        else:
            return None  # the formulas have no value on such rows, so there is nothing to compare
        steps = self._steps and self._steps._replace(clip=norm / 2)
        others = [self._by_arrays(self._disturbed(flat)) for _ in range(_DISTURBANCES)]
        others.append(({name: values * (1 + self._rounding) for name, values in exact.items()}, norm))
        expected, *nearby = (self._after(steps, flat, *each) for each in [(exact, norm), *others])
        for name, found in self._by_plan(steps, flat):
            original = name.removeprefix(_COPY)
            wanted, stored = expected[original], 8 * self._epsilon if name == original else _TENSOR_ROUNDING["bf16"]
            moved = np.max([_norm(each[original] - wanted) for each in nearby])
            allowed, gap = _MARGIN * moved + stored * _norm(wanted) + _FLUSHED, _norm(found - wanted)
            if np.isfinite(allowed) and not gap <= allowed:
                return f"it is off by {gap:.2g} in {name}, where rounding explains {allowed:.2g}"
        return None

    def repeats(self) -> bool:
        """Whether a replayed graph, and two steps in one program, give the bits of single launches."""
        state, flat, steps = self._state, self._parameters(1), self._steps
        if steps is None:
            first, second = ([values.tobytes() for _, values in self._by_plan(None, flat)] for _ in range(2))
            return first == second
        one, two = (
            trial.steps(steps.rule, self._task.work, count, steps.batch, _RATE / 100, _PENALTY, float(self._task.clip))
            for count in (1, 2)
        )
        trainer, found = Trainer(self._executor, feed_for(state, self._data), one), []
        for runs in [one, one._replace(epoch=2)], [two]:
            self._load(flat)
            found.append(b"".join(trainer.start(run)().tobytes() for run in runs) + state.read(0).tobytes())
        return found[0] == found[1]

    def _parameters(self, size: float) -> HostArray:
        flat = trial.parameters(self._architecture, self._rng, size / 4 if self._calm else size)
        for stage in self._executor.plan.stages if self._calm else ():
            if isinstance(stage, DenseForward) and stage.hidden:
                b = stage.block.bias.view(flat)
                b[:] = size * self._rng.uniform(1, 1.5, len(b)) * self._rng.choice([-1, 1, 1], len(b))
        return flat

    def _load(self, flat: HostArray) -> None:
        state = self._state
        state.write(0, flat)
        for slot, moment in enumerate(self._moments, 1):
            state.write(slot, np.resize(moment, flat.shape))
        state.steps = state.launched = _EARLIER_STEPS

    def _disturbed(self, flat: HostArray) -> HostArray:
        """On average the weights shrink, as they do if tensor cores cut digits off."""
        factors = trial.uniform(self._rng, 1 - 3 * self._rounding, 1 + self._rounding, flat.shape, flat.dtype)
        factors *= flat
        return factors

    def _by_arrays(self, flat: HostArray) -> tuple[Results, float]:
        """The cost with the outputs or with samples of the gradient; and, for clipping, its norm."""
        engine, data, steps = ArrayEngine(self._architecture), self._data.rows(self._live), self._steps
        engine.slots = [flat]
        if not self._task.work.goal.backward:
            cost, outputs = engine.forward(data)
            return {"the cost": np.array([cost]), "the outputs": outputs}, 0.0
        if self._task.work.goal.given:
            g, by_input = engine.backward(data, self._task.work.goal.inputs)
            return self._sampling(g) | ({} if by_input is None else {_BY_INPUT: by_input}), 0.0
        masks = Masks(steps.dropout, steps.key, _EARLIER_STEPS, self._positions) if steps and steps.dropout else None
        cost, g = engine.summed_gradient(data, 1.0, masks)
        cost += engine.penalise(g, self._penalty) if steps and self._penalty else 0.0
        return {"the cost": np.array([cost])} | self._sampling(g), engine.norm(g) if self._task.clip else 0.0

    def _after(self, steps: Steps | None, flat: HostArray, results: Results, norm: float) -> Results:
        """What a step makes of a gradient."""
        if steps is None:
            return results
        after, factor = {"the cost": results["the cost"]}, steps.clip / (norm + CLIP_EPSILON) if steps.clip else 1.0
        for name, at in self._samples.items():
            g = (results[name] * factor).astype(flat.dtype)
            slots = [flat[at], *(moment[at % len(moment)] for moment in self._moments)]
            _, *updated = steps.rule.apply(g, slots, steps.coefficients[0])
            after |= {_in_slot(slot, name): values for slot, values in enumerate(updated)}
        return after

    def _by_plan(self, steps: Steps | None, flat: HostArray) -> Iterator[tuple[str, HostArray]]:
        state, executor, feed = self._state, self._executor, feed_for(self._state, self._data)
        self._load(flat)
        if steps is None:
            swept, goal = sweeps.sweep(executor, feed, 1.0), self._task.work.goal
            if not goal.given:
                yield "the cost", np.array([swept.cost])
            if goal.backward:
                yield from self._sampling(state.layout.unpad(state.gradient.get())).items()
            else:
                yield "the outputs", swept.outputs.get()[self._live]
            if goal.inputs:
                yield _BY_INPUT, swept.by_input.get()[self._live]
        else:
            yield "the cost", Trainer(executor, feed, steps).start(steps)() / steps.batch
            if self._calm and len(self._moments):  # from moments of 0, Adam's step is the gradient's sign
                slots, copied = range(1, len(state.slots)), False
            else:
                slots, copied = range(len(state.slots)), executor.plan.keeps_rounded
            for slot in slots:
                yield from ((_in_slot(slot, name), values) for name, values in self._sampling(state.read(slot)).items())
            if copied:
                for name, bits in self._sampling(state.layout.unpad(state.rounded.get())).items():
                    yield _COPY + name, (bits.astype(np.uint32) << 16).view(np.float32)

    def _sampling(self, flat: HostArray) -> Results:
        return {name: flat[at] for name, at in self._samples.items()}


def _in_slot(slot: int, name: str) -> str:
    return f"moment {slot} of {name}" if slot else name


def _norm(values: HostArray) -> float:
    return float(np.linalg.norm(values.astype(np.float64)))
