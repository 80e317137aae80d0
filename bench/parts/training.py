"""`fit`: on the named workloads, in float64, and on shapes that nobody tuned for."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import geometric_mean

import numpy as np

import gpubp
from bench import workloads
from bench.parts.settings import Settings
from bench.peers.ours import Gpubp
from bench.race import Field, Row, describe, sparing_compilation
from bench.workloads import Problem
from gpubp.activations import ACTIVATIONS
from gpubp.benchmark import timing
from gpubp.benchmark.hardware import cpu_flops
from gpubp.benchmark.timing import Effort, repeated
from gpubp.benchmark.workload import Workload
from gpubp.costs import COSTS

_NAMED = Effort(turns=7, turn_seconds=0.15, most_units=4, patience=1.5)
_BRIEF = Effort(turns=5, turn_seconds=0.15, most_units=4, patience=0.8)
_SHAPES = Effort(turns=5, turn_seconds=0.06, most_units=4096, patience=0.5)
_OPTIMIZERS = (gpubp.SGD(1e-3), gpubp.SGD(3e-4, 0.9), gpubp.Adam(3e-4), gpubp.AdamW(3e-4), gpubp.RMSprop(1e-4))
_EPOCH_FLOP, _EPOCH_ROWS, _EPOCH_STEPS = 6e9, 16384, 200  # at most, so that the slowest peer's epoch is short


def _train(problem: Problem, settings: Settings, effort: Effort, first_epoch: bool = False, epochs: int = 1) -> Row:
    field, effort = Field(["gpubp"], problem), settings.effort(effort)
    race = partial(field.train_long, epochs, effort) if epochs > 1 else partial(field.train, effort, first_epoch)
    row, ours = sparing_compilation(settings.names(), race), field.contestants["gpubp"]
    assert isinstance(ours, Gpubp)
    return row | {"density": ours.densities()}


def named(name: str, settings: Settings) -> Iterator[Row]:
    """The ceiling is measured again for each row: a machine's speed drifts, and the report takes the best."""
    epochs = min(workloads.CPU[name].epochs, 3) if settings.toy else workloads.CPU[name].epochs
    row = _train(settings.problem(name), settings, _NAMED, epochs=epochs)
    yield row | {"workload": name, "target": workloads.CPU[name].target, "ceiling": cpu_flops("float32")}


def short_epochs(settings: Settings) -> Iterator[Row]:
    """A step of `xor`'s network in epochs of 3 steps and of 3,000, in calls of the same number of steps."""
    short = replace(workloads.CPU["xor"].workload, steps=3)
    steps, runs = 3000 if settings.toy else 30_000, {}
    for workload in (short, replace(short, steps=3000)):
        ours = Gpubp(Problem.of(workload), "cpu")
        ours.prepare(np.empty(0))
        runs[f"epochs of {workload.steps:,}"] = repeated(partial(ours.train, steps // workload.steps))
    timings = {name: call.per(steps) for name, call in timing.race(runs, settings.effort(_NAMED)).items()}
    yield describe(short) | {
        "workload": "short epochs",
        "times": {name: t._asdict() for name, t in timings.items()},
        "ratio": timings["epochs of 3"].median / timings["epochs of 3,000"].median,
    }


def float64(settings: Settings) -> Iterator[Row]:
    for name in ("tiny",) if settings.toy else ("tiny", "default", "medium", "narrow", "wide-tanh"):
        problem = settings.problem(name, "float64")
        problem = problem.first(problem.workload.batch, max(2, problem.workload.steps // 4))
        row = _train(problem, settings, _BRIEF)
        yield row | {"workload": name, "target": 1, "ceiling": cpu_flops("float64")}


def random_workload(rng: np.random.Generator) -> Workload:
    """1 to 10 layers. Widths, from 3 to 1,500, and batches are log-uniform; one in six is a full batch."""

    def between(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    layers = tuple(between(3, 1500) for _ in range(rng.integers(1, 11) + 1))
    # Softmax is for outputs only, and a stack of exponentials overflows in any library.
    activations = [name for name in ACTIVATIONS if name != "softmax" and (name != "exp" or len(layers) <= 3)]
    formulas = str(rng.choice(activations)), str(rng.choice(list(COSTS))), _OPTIMIZERS[rng.integers(len(_OPTIMIZERS))]
    if not rng.integers(6):
        return Workload(layers, between(100, 8192), 1, *formulas)
    workload = Workload(layers, between(1, 4096), 2, *formulas)
    steps = min(int(_EPOCH_FLOP / workload.effective_flop), _EPOCH_ROWS // workload.batch, _EPOCH_STEPS)
    return replace(workload, steps=max(2, steps))


def _shape(number: int, settings: Settings) -> Row:
    """Costs are compared in the first epoch: on some of these shapes, training amplifies rounding without limit."""
    rng = np.random.default_rng([settings.seed, number])
    while True:
        problem = Problem.of(settings.sized(random_workload(rng)))
        try:
            return _train(problem, settings, _SHAPES, first_epoch=True)
        except gpubp.DivergenceError:
            print(f"drawn again, as training diverges: {problem.workload!r}")


def shapes(settings: Settings) -> Iterator[Row]:
    speedups = []
    for number in settings.shapes:
        row = _shape(number, settings)
        speedups.append(row["speedup"])
        yield row | {"workload": f"shape {number}", "seed": settings.seed, "target": 1}
    if all(speedups):
        print(f"seed {settings.seed}: geometric mean {geometric_mean(speedups):.2f}x, least {min(speedups):.2f}x")
