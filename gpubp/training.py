"""An epoch: mini-batch steps, handed to the engine in runs short enough for progress and Ctrl-C."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpubp.errors import DivergenceError
from gpubp.optimizers import Optimizer
from gpubp_kernels.backend import HostArray
from gpubp_kernels.contract import Data, Engine, Steps
from gpubp_kernels.formulas import Rule

_RUN_SECONDS = 0.1
_RUN_STEPS = 1 << 14  # at most, which bounds the tables of per-step values
_TABLE_STEPS = 256
_SLOW_MACHINE = 2e9  # multiply-adds per second, assumed until a run has been timed


@dataclass
class Progress:
    """How far a network has come. With `Engine.steps`, the seed and the slots, this is all of its state."""

    epochs: int = 0
    optimizer: tuple[str, ...] = ()  # the `Optimizer.kind` whose moments the engine holds
    optimizer_start: int = 0  # the value of `Engine.steps` when those were zeroed
    pace: float = 0.0  # multiply-adds per second in the last run: it sets the length of runs, never a result


class Recipe(NamedTuple):
    """What stays the same throughout a call to `fit`."""

    optimizer: Optimizer
    batch: int
    shuffle: bool
    key: int
    mean_weight: float
    penalty: float  # l2 / M
    dropout: tuple[float, ...]
    clip: float


def adopt(engine: Engine, progress: Progress, optimizer: Optimizer) -> None:
    """Start another kind of optimizer with fresh state."""
    if progress.optimizer != optimizer.kind:
        engine.reset_moments(len(optimizer.moments))
        progress.optimizer, progress.optimizer_start = optimizer.kind, engine.steps


def run_epoch(
    engine: Engine, progress: Progress, data: Data, recipe: Recipe, advance: Callable[[int], object] | None = None
) -> float:
    """Train on each row of placed `data` once, and return the epoch's cost. `advance` is told of rows done."""
    optimizer, batch, shuffle, key, mean_weight, penalty, dropout, clip = recipe
    rows, rule = data.x.shape[0], optimizer.rule
    order = progress.epochs if shuffle and batch < rows else None
    step_work = 3 * (batch + 8) * engine.architecture.n_parameters  # an update costs about as much as 8 rows
    total, start = 0.0, 0
    while start < rows:
        count = min(int(_RUN_SECONDS * (progress.pace or _SLOW_MACHINE) / step_work) or 1, _RUN_STEPS)
        span = min(count * batch, rows - start)
        factors = _factors(span, batch, mean_weight, penalty)
        coefficients = _coefficients(rule, optimizer.lr, engine.steps - progress.optimizer_start, len(factors))
        began = time.perf_counter()
        total += engine.train(data, Steps(rule, coefficients, factors, start, batch, key, order, dropout, clip))
        progress.pace = max(len(factors) * step_work / (time.perf_counter() - began + 1e-9), progress.pace / 4)
        if not math.isfinite(total):
            raise DivergenceError(
                f"training diverged in epoch {progress.epochs + 1}: the cost or a gradient is no longer finite. "
                f"Lower the learning rate (now {optimizer.lr:g}), or scale the inputs and targets to about 1"
            )
        start += span
        if advance:
            advance(span)
    progress.epochs += 1
    return float(total / rows)


@lru_cache(maxsize=8)
def _factors(rows: int, batch: int, mean_weight: float, penalty: float) -> HostArray:
    """Each step's scale and penalty. The data term is averaged over the step's own rows, a short last batch too."""
    sizes = np.minimum(batch, np.arange(rows, 0, -batch))
    return np.stack([1 / (sizes * mean_weight), np.full(len(sizes), penalty)], axis=1)


def _coefficients(rule: Rule, rate: float, done: int, count: int) -> HostArray:
    """The rule's coefficients for the next `count` steps. Short calls share a table, which costs more than a step."""
    offset = done % _TABLE_STEPS
    if offset + count <= _TABLE_STEPS:
        return _shared_table(rule, rate, done - offset)[offset : offset + count]
    return rule.table(np.arange(done, done + count) + 1, np.array(rate))


@lru_cache(maxsize=8)
def _shared_table(rule: Rule, rate: float, done: int) -> HostArray:
    return rule.table(np.arange(done, done + _TABLE_STEPS) + 1, np.array(rate))
