"""An epoch: mini-batch steps, handed to the engine in runs short enough for progress and Ctrl-C."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from time import perf_counter

import numpy as np

from gpubp.dataset import Dataset
from gpubp.errors import DivergenceError
from gpubp.optimizers import Optimizer
from gpubp.recipe import Recipe
from gpubp.schedules import Plateau
from gpubp_kernels.backend import HostArray
from gpubp_kernels.contract import Engine, Steps
from gpubp_kernels.formulas import Rule

_RUN_SECONDS = 0.1
_RUN_STEPS = 1 << 14  # at most, which bounds the tables of per-step values
_TABLE_STEPS = 256


@dataclass(slots=True)
class Progress:
    """How far a network has come. With `Engine.steps`, the seed and the slots, this is all of its state."""

    epochs: int = 0
    optimizer: tuple[str, ...] = ()  # the `Optimizer.kind` whose moments the engine holds
    optimizer_start: int = 0  # the value of `Engine.steps` when those were zeroed
    plateau: Plateau | None = None


class Pace:
    """How many steps an engine takes in a run. This follows the clock, and so must never change a result."""

    def __init__(self) -> None:
        self._kind: object = None
        self._steps = 1

    def steps(self, kind: object) -> int:
        """Nothing is known of a new `kind` of step, which may take a microsecond or a minute."""
        return self._steps if kind == self._kind else 1

    def note(self, kind: object, steps: int, seconds: float) -> None:
        """One slow run, which may have compiled something, shortens the next by a factor of 4 at most."""
        fitting = min(int(steps * _RUN_SECONDS / (seconds + 1e-9)), _RUN_STEPS)
        self._kind, self._steps = kind, max(fitting, self.steps(kind) // 4, 1)


def adopt(engine: Engine, progress: Progress, kind: tuple[str, ...]) -> None:
    """Start an optimizer of this `kind` with fresh state."""
    progress.optimizer = ()  # true of any moments, should Ctrl-C come now
    engine.reset_moments(len(kind[1:]))
    progress.optimizer_start, progress.optimizer = engine.steps, kind


def run_epoch(
    rows: Dataset,
    optimizer: Optimizer,
    recipe: Recipe,
    progress: Progress,
    pace: Pace,
    advance: Callable[[float], object] | None,
) -> tuple[float, float]:
    """Train on each row once. Return the epoch's cost and its last rate.

    `advance` is told of each share of the epoch that is done.
    """
    engine, team, count, key = rows.engine, rows.team, rows.census.rows, rows.source.blueprint.key
    rule, batch, total = optimizer.rule, recipe.batch, 0.0
    for data, shares, order in rows.windows(batch, progress.epochs if recipe.shuffle and batch < count else None):
        start, kind = 0, (batch, type(data.x))
        while span := len(data.y) - start:
            if span > batch:
                span = min(span, batch * (team.agree(pace.steps(kind)) if team else pace.steps(kind)))
            factors = recipe.factors(start, span, shares, key, order)
            table, rate = coefficients(engine, progress, optimizer, recipe, len(factors))
            if team and not team.all_have(np.float32(rate)):
                raise ValueError("the schedule must give the same rates on every rank")
            steps = Steps(rule, table, factors, start, batch, key, order, recipe.dropout, recipe.clip, team, total)
            began = perf_counter()
            total = engine.train(data, steps)
            if batch < count:
                pace.note(kind, len(factors), perf_counter() - began)
            if not math.isfinite(total):
                raise divergence(progress, rate)
            start += span
            if advance:
                advance(span / count)
    progress.epochs += 1
    return float(total / count), rate


def divergence(progress: Progress, rate: float) -> DivergenceError:
    return DivergenceError(
        f"training diverged in epoch {progress.epochs + 1}: the cost or a gradient is no longer finite. "
        f"Lower the learning rate (now {rate:g}), or scale the inputs and targets to about 1"
    )


def coefficients(
    engine: Engine, progress: Progress, optimizer: Optimizer, recipe: Recipe, count: int
) -> tuple[HostArray, float]:
    """The rule's coefficients for the next `count` steps, and the last one's rate. A new optimizer begins here."""
    rates = None
    if recipe.schedule:
        factors = recipe.schedule.factors(np.arange(engine.steps, engine.steps + count), recipe.planned)
        rates = factors * (optimizer.lr * (progress.plateau.factor if progress.plateau else 1))
    if progress.optimizer != optimizer.kind:
        adopt(engine, progress, optimizer.kind)
    rule, done = optimizer.rule, engine.steps - progress.optimizer_start
    if rates is not None:
        return _table(rule, rates, done, count), float(rates[-1])
    if (offset := done % _TABLE_STEPS) + count > _TABLE_STEPS:
        return _table(rule, optimizer.lr, done, count), optimizer.lr
    return _shared_table(rule, optimizer.lr, done - offset, _TABLE_STEPS)[offset : offset + count], optimizer.lr


def _table(rule: Rule, rates: float | HostArray, done: int, count: int) -> HostArray:
    return rule.table(np.arange(done, done + count) + 1, np.asarray(rates))


_shared_table = lru_cache(maxsize=8)(_table)  # for short calls, as a table costs more than a step
