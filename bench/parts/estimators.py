"""Whole fits of gpubp's estimators and of scikit-learn's, for speed and score."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import gpubp
from bench.parts.settings import Settings
from bench.race import Row, describe, standings
from gpubp.benchmark import timing
from gpubp.benchmark.timing import Effort
from gpubp.benchmark.workload import Workload
from gpubp.tabular.readers.idx import read_idx
from gpubp_kernels.backend import HostArray

TARGET = 4
_EFFORT = Effort(turns=3, most_units=1, patience=5.0, least_turns=1)  # a fit of many seconds is its own average


class Split(NamedTuple):
    x: HostArray
    y: HostArray
    x_test: HostArray
    y_test: HostArray

    def astype(self, dtype: str) -> "Split":
        x, y, x_test, y_test = (a.astype(dtype, copy=False) if a.dtype.kind == "f" else a for a in self)
        return Split(x, y, x_test, y_test)


class Task(NamedTuple):
    name: str
    estimator: str
    raw: Split  # gpubp scales this itself, on the clock
    prepared: Split  # scikit-learn gets it scaled for free
    epochs: int


def fashion(folder: Path) -> Task:
    names = ("train-images", "train-labels", "t10k-images", "t10k-labels")
    x, y, x_test, y_test = (read_idx(next(folder.glob(f"{name}*"))) for name in names)
    raw = Split(x.reshape(len(x), -1).astype(np.float32), y, x_test.reshape(len(x_test), -1).astype(np.float32), y_test)
    return Task("Fashion-MNIST", "MLPClassifier", raw, Split(raw.x / 255, y, raw.x_test / 255, y_test), 20)


@dataclass
class _Fitter:
    """A unit of work is one whole `fit` with default settings, from the next seed. The first only warms up."""

    kind: Any
    split: Split
    epochs: int
    warm_up: int  # the first fit's epochs
    seeds: Iterator[int]
    settings: dict[str, Any] = field(default_factory=dict)
    fitted: list[Any] = field(default_factory=list)

    def fit(self) -> None:
        epochs = self.epochs if self.fitted else self.warm_up
        estimator = self.kind(max_iter=epochs, random_state=next(self.seeds), n_iter_no_change=np.inf, **self.settings)
        self.fitted.append(estimator.fit(self.split.x, self.split.y))

    def scores(self) -> list[float]:
        return [estimator.score(self.split.x_test, self.split.y_test) for estimator in self.fitted[1:]]


def race_fits(task: Task, dtype: str, effort: Effort, seed: int = 0) -> Row:
    """Its times are those of an epoch. gpubp warms up with a whole fit, as some kernels compile only late in one."""
    from sklearn import exceptions, neural_network

    ours, theirs = getattr(gpubp, task.estimator), getattr(neural_network, task.estimator)
    fitters = {
        "gpubp": _Fitter(ours, task.raw.astype(dtype), task.epochs, task.epochs, count(seed), {"device": "cpu"}),
        "sklearn": _Fitter(theirs, task.prepared.astype(dtype), task.epochs, 1, count(seed)),
    }
    with warnings.catch_warnings(action="ignore", category=exceptions.ConvergenceWarning):
        fits = timing.race({name: timing.repeated(fitter.fit) for name, fitter in fitters.items()}, effort)
    return standings({name: fit.per(task.epochs) for name, fit in fits.items()}) | {
        "workload": f"{task.name}, {dtype}",
        "epochs": task.epochs,
        "target": TARGET,
        "scores": {name: fitter.scores() for name, fitter in fitters.items()},
    }


def on_images(settings: Settings) -> Iterator[Row]:
    task = fashion(settings.images)
    task = task._replace(epochs=2) if settings.toy else task
    for dtype in ("float32", "float64"):
        defaults = Workload((784, 100, 10), 200, len(task.raw.x) // 200, precision=dtype)
        yield describe(defaults, task.name) | race_fits(task, dtype, settings.effort(_EFFORT), settings.seed)
