"""How time and memory grow with the rows, and with the non-zeros of sparse input."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import sparse

from bench import workloads
from bench.parts.settings import Settings
from bench.race import Field, Row, describe
from bench.workloads import Problem
from gpubp.benchmark.hardware import peak_memory
from gpubp.benchmark.timing import Effort, race, repeated
from gpubp.benchmark.workload import Workload
from gpubp.network import Network

_EFFORT = Effort(turns=5, turn_seconds=0.1, most_units=4, patience=1.0)
_SPARSE = ((10_000, 10), (10_000, 100), (10_000, 1000), (100_000, 100))  # columns, and non-zeros in a row


def _epoch(net: Network, problem: Problem) -> None:
    net.fit(problem.x, problem.y, 1, problem.workload.batch, problem.workload.optimizer)


def _work_memory(problem: Problem) -> int:
    """What a network's first epoch allocates, the optimizer's moments included. Compile before calling this."""
    return peak_memory(partial(_epoch, problem.workload.network(), problem))


def scaling(settings: Settings) -> Iterator[Row]:
    for name, steps in (("tiny", 3),) if settings.toy else (("tiny", 3125), ("medium", 100)):
        few = replace(workloads.CPU[name].workload, steps=steps)
        problems = {"rows": Problem.of(few), "10 times the rows": Problem.of(replace(few, steps=10 * steps))}
        net = few.network()  # one for both, so that both see the same share of zeros
        runs = {size: repeated(partial(_epoch, net, problem)) for size, problem in problems.items()}
        timings = race(runs, settings.effort(_EFFORT))
        yield describe(few) | {
            "workload": name,
            "times": {size: t._asdict() for size, t in timings.items()},
            "ratio": timings["10 times the rows"].median / timings["rows"].median,
            "bytes": {size: _work_memory(problem) for size, problem in problems.items()},
        }


def sparse_problem(workload: Workload, per_row: int) -> Problem:
    """Rows with one non-zero in each of `per_row` equal stretches of the columns."""
    rng, rows, columns = np.random.default_rng(0), workload.rows, workload.layers[0]
    stretch = columns // per_row
    indices = rng.integers(stretch, size=(rows, per_row), dtype=np.int32) + stretch * np.arange(per_row, dtype=np.int32)
    values = rng.standard_normal(indices.size, workload.dtype) / per_row**0.5
    x = sparse.csr_array((values, indices.ravel(), per_row * np.arange(rows + 1, dtype=np.int32)), (rows, columns))
    y = (x @ rng.standard_normal((columns, workload.layers[-1]), workload.dtype)).argmax(axis=1)
    return replace(Problem.of(workload, (x, y)), source=f"{per_row:,} non-zeros in a row")


def sparse_input(settings: Settings) -> Iterator[Row]:
    for columns, per_row in ((30, 3),) if settings.toy else _SPARSE:
        problem = sparse_problem(settings.sized(Workload((columns, 64, 10), 1024, 8)), per_row)
        row = Field(settings.names(["sklearn"]), problem).train(settings.effort(_EFFORT), first_epoch=True)
        sizes = {"work": _work_memory(problem), "the rows, were they dense": 4 * problem.workload.rows * columns}
        yield row | {"workload": f"{per_row:,} of {columns:,}", "non_zeros": per_row * row["batch"], "bytes": sizes}
