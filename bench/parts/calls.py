"""The other calls that users make: `predict` on one row, whole data sets at once, and `fit` batch by batch."""

from collections.abc import Iterator
from functools import partial

from bench import peers
from bench.parts.settings import Settings
from bench.race import Field, Row, sparing_compilation
from bench.workloads import Problem
from gpubp.benchmark.timing import Effort

_EFFORT = Effort(turns=5, turn_seconds=0.04, patience=0.3)
_BULK_ROWS, _ONLINE_BATCH, _ONLINE_STEPS = 60_000, 32, 300


def _call(problem: Problem, method: str, effort: Effort, names: list[str]) -> Row:
    return Field(names, problem).call(method, effort)


def _stream(problem: Problem, effort: Effort, names: list[str]) -> Row:
    return Field(names, problem).stream(effort)


def latency(settings: Settings) -> Iterator[Row]:
    for name in ("tiny",) if settings.toy else ("tiny", "medium"):
        race = partial(_call, settings.problem(name, batch=1, steps=1), "predict", settings.effort(_EFFORT))
        yield sparing_compilation(settings.names(peers.PREDICTING), race) | {"workload": name, "target": 2}


def bulk(settings: Settings) -> Iterator[Row]:
    for name in ("tiny",) if settings.toy else ("tiny", "medium"):
        problem = settings.problem(name, batch=4000 if settings.toy else _BULK_ROWS, steps=1)
        for method in ("predict", "evaluate", "gradients"):
            race = partial(_call, problem, method, settings.effort(_EFFORT))
            row = sparing_compilation(settings.names(peers.PREDICTING), race)
            yield row | {"workload": f"{method}, {name}", "target": 1.5}


def online(settings: Settings) -> Iterator[Row]:
    for name in ("tiny",) if settings.toy else ("tiny", "medium"):
        problem = settings.problem(name, batch=_ONLINE_BATCH, steps=3 if settings.toy else _ONLINE_STEPS)
        race = partial(_stream, problem, settings.effort(_EFFORT._replace(most_units=4)))
        yield sparing_compilation(settings.names(), race) | {"workload": name, "target": 2}
