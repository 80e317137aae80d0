"""An epoch: mini-batch steps, handed to the engine in runs short enough for progress and Ctrl-C."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from time import perf_counter

import numpy as np

from gpubp.errors import DivergenceError
from gpubp.optimizers import Optimizer
from gpubp.schedules import Plateau, Schedule
from gpubp_kernels import counters
from gpubp_kernels.backend import HostArray
from gpubp_kernels.contract import Data, Engine, Steps
from gpubp_kernels.formulas import Rule

_RUN_SECONDS = 0.1
_RUN_STEPS = 1 << 14  # at most, which bounds the tables of per-step values
_TABLE_STEPS = 256
_SLOW_MACHINE = 2e9  # multiply-adds per second, assumed until a run has been timed


@dataclass(slots=True)
class Progress:
    """How far a network has come. With `Engine.steps`, the seed and the slots, this is all of its state."""

    epochs: int = 0
    optimizer: tuple[str, ...] = ()  # the `Optimizer.kind` whose moments the engine holds
    optimizer_start: int = 0  # the value of `Engine.steps` when those were zeroed
    plateau: Plateau | None = None
    pace: float = 0.0  # multiply-adds per second in the last run: it sets the length of runs, never a result


@dataclass(slots=True)
class Recipe:
    """What stays the same throughout a call to `fit`.

    A step descends `boost / size * sum(weight * C_x) + penalty / 2 * sum(W^2)`, where `size` is its number of rows.
    With `per_batch` the penalty is divided by `size` too, and `size` is the sum of its rows' `shares` if there are any.
    """

    optimizer: Optimizer
    batch: int
    shuffle: bool
    key: int
    boost: float
    penalty: float
    per_batch: bool
    shares: HostArray | None
    dropout: tuple[float, ...]
    clip: float
    schedule: Schedule | None = None
    planned: range = range(0)  # the lifetime steps of the whole run, for the schedule


def adopt(engine: Engine, progress: Progress, kind: tuple[str, ...]) -> None:
    """Start an optimizer of this `kind` with fresh state."""
    progress.optimizer = ()  # true of any moments, should Ctrl-C come now
    engine.reset_moments(len(kind[1:]))
    progress.optimizer_start, progress.optimizer = engine.steps, kind


def run_epoch(
    engine: Engine, progress: Progress, data: Data, recipe: Recipe, advance: Callable[[float], object] | None
) -> tuple[float, float]:
    """Train on each row of placed `data` once. Return the epoch's cost and its last rate.

    `advance` is told of each share of the epoch that is done.
    """
    optimizer, batch, rows = recipe.optimizer, recipe.batch, data.x.shape[0]
    if progress.optimizer != optimizer.kind:
        adopt(engine, progress, optimizer.kind)
    rule, rate = optimizer.rule, optimizer.lr
    order = progress.epochs if recipe.shuffle and batch < rows else None
    step_work = 3 * (batch + 8) * engine.architecture.n_parameters  # an update costs about as much as 8 rows
    total, start = 0.0, 0
    while start < rows:
        span, count = rows - start, 1
        if span > batch:
            count = min(int(_RUN_SECONDS * (progress.pace or _SLOW_MACHINE) / step_work) or 1, _RUN_STEPS)
            span = min(count * batch, span)
            count = -(-span // batch)
        if recipe.shares is None:
            factors = _even_factors(span, batch, recipe.boost, recipe.penalty, recipe.per_batch)
        else:
            factors = _weighted_factors(recipe, recipe.shares, np.arange(start, start + span), order)
        done = engine.steps - progress.optimizer_start
        if recipe.schedule is None:
            coefficients = _coefficients(rule, rate, done, count)
        else:
            rates = recipe.schedule.factors(np.arange(engine.steps, engine.steps + count), recipe.planned)
            rates = rates * (optimizer.lr * (progress.plateau.factor if progress.plateau else 1))
            coefficients, rate = rule.table(np.arange(done, done + count) + 1, rates), float(rates[-1])
        steps = Steps(rule, coefficients, factors, start, batch, recipe.key, order, recipe.dropout, recipe.clip)
        if batch == rows:
            total += engine.train(data, steps)
        else:
            began = perf_counter()
            total += engine.train(data, steps)
            progress.pace = max(count * step_work / (perf_counter() - began + 1e-9), progress.pace / 4)
        if not math.isfinite(total):
            raise DivergenceError(
                f"training diverged in epoch {progress.epochs + 1}: the cost or a gradient is no longer finite. "
                f"Lower the learning rate (now {rate:g}), or scale the inputs and targets to about 1"
            )
        start += span
        if advance:
            advance(span / rows)
    progress.epochs += 1
    return float(total / rows), rate


def _factors(sizes: HostArray, boost: float, penalty: float, per_batch: bool) -> HostArray:
    """Each step's scale and penalty."""
    return np.stack([boost / sizes, penalty / sizes if per_batch else np.full(len(sizes), penalty)], axis=1)


@lru_cache(maxsize=8)
def _even_factors(rows: int, batch: int, boost: float, penalty: float, per_batch: bool) -> HostArray:
    """The data term is averaged over each step's own rows, a short last batch too."""
    return _factors(np.minimum(batch, np.arange(rows, 0, -batch)), boost, penalty, per_batch)


def _weighted_factors(recipe: Recipe, shares: HostArray, positions: HostArray, epoch: int | None) -> HostArray:
    visited = positions if epoch is None else counters.row_order(positions, len(shares), recipe.key, epoch)
    sizes = np.add.reduceat(shares[visited], np.arange(0, len(visited), recipe.batch))
    return _factors(sizes, recipe.boost, recipe.penalty, recipe.per_batch)


def _coefficients(rule: Rule, rate: float, done: int, count: int) -> HostArray:
    """The rule's coefficients for the next `count` steps. Short calls share a table, which costs more than a step."""
    offset = done % _TABLE_STEPS
    if offset + count <= _TABLE_STEPS:
        return _shared_table(rule, rate, done - offset)[offset : offset + count]
    return rule.table(np.arange(done, done + count) + 1, np.array(rate))


@lru_cache(maxsize=8)
def _shared_table(rule: Rule, rate: float, done: int) -> HostArray:
    return rule.table(np.arange(done, done + _TABLE_STEPS) + 1, np.array(rate))
