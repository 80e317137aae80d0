"""gpubp at its default settings against its peers, on shapes that nobody tuned for."""

import signal
import time
import traceback
from functools import partial

import numpy as np

from bench import peers, workloads
from bench.cuda import races
from bench.cuda.venue import CRASHED, Venue, die_if_spoiled
from bench.parts.training import random_workload
from bench.race import Field, Row, describe, explain, final, is_sound, summary
from bench.record import Record
from bench.workloads import Problem
from gpubp.benchmark.timing import Effort
from gpubp.benchmark.workload import Workload

# Every shape has a round before any has the next, so a lack of time costs only the peers that are slowest to compile.
ROUNDS = {
    "heat": ("torch eager", "torch graph", "jax", "jax graph"),
    "torch compiled": ("torch compiled graph",),
    "torch max-autotune": ("torch max-autotune graph", "torch max-autotune"),
}
_COUNT, _TOY_COUNT = 20, 2
_EFFORT = Effort(turns=5, turn_seconds=0.03, most_units=256, patience=0.2)
_STEPS, _EPOCH_VALUES = (32, 16, 8, 4), 1 << 25
_HUNG_SECONDS = 90  # in one round of one shape
_LAST_SECONDS = 20  # none is begun with less time left


def names(venue: Venue) -> list[str]:
    return [f"shape {number + 1}" for number in range(_TOY_COUNT if venue.rehearsal else _COUNT)]


def workload_of(seed: int, name: str) -> Workload:
    """The layers and the batch are drawn as for the CPU. All else is the default, but for a low learning rate."""
    drawn = random_workload(np.random.default_rng([seed, int(name.split()[-1])]))
    values = drawn.batch * max(drawn.layers[0], drawn.layers[-1])
    steps = next((steps for steps in _STEPS if steps * values <= _EPOCH_VALUES), _STEPS[-1])
    return Workload(drawn.layers, drawn.batch, steps, optimizer=workloads.GENTLE)


def _problem(venue: Venue, name: str) -> Problem:
    return Problem.of(venue.sized(workload_of(venue.seed, name)))


def compile_ahead(venue: Venue, name: str, *contestants: str) -> bool:
    return races.compile_for(venue, name, _problem(venue, name), contestants)


def _entrants(venue: Venue, stage: str) -> list[str]:
    return [name for name in ROUNDS[stage] if name in venue.rivals]


def _blank(venue: Venue, name: str) -> Row:
    row = {"part": "shapes", "workload": name, "seed": venue.seed, "target": 1}
    row |= describe(venue.sized(workload_of(venue.seed, name)))
    return row | races.unraced([stage for stage in ROUNDS if stage == "heat" or _entrants(venue, stage)])


def _round(venue: Venue, row: Row, stage: str) -> Row:
    field = Field([], _problem(venue, row["workload"]), venue.device)
    signal.alarm(_HUNG_SECONDS)  # which ends the process, even inside the driver
    try:
        return final(row, _entrants(venue, stage), partial(races.train, field, venue.effort(_EFFORT)))
    except Exception as error:
        traceback.print_exc()
        return row | {"failures": row["failures"] | {stage: explain(error)}}
    finally:
        signal.alarm(0)


def _is_due(venue: Venue, row: Row, stage: str) -> bool:
    """A peer that was not compiled ahead could take minutes, so it is left out of the later rounds."""
    ready = (races.compiled_mark(venue, row["workload"], name).exists() for name in _entrants(venue, stage))
    return stage in row["unfinished"] and (stage == "heat" or ("gpubp" in row["times"] and all(ready)))


def measure(venue: Venue, deadline: str) -> bool:
    """Race until `deadline`, by `time.time`. A process carries on where the last one was lost.

    A round is down as failed until it has run, so the record blames the right one for a crash. Every shape must have
    its heat, and lists the later rounds that it missed as `unfinished`.
    """
    results = Record(venue.out)
    others = [row for row in results.rows if row["part"] != "shapes"]
    rows = [row for row in results.rows if row["part"] == "shapes"] or [_blank(venue, name) for name in names(venue)]
    results.update(rows=others + rows)
    for stage in ROUNDS:
        for place, row in enumerate(rows):
            if _is_due(venue, row, stage) and time.time() < float(deadline) - _LAST_SECONDS:
                row["unfinished"].remove(stage)
                rows[place] = row | {"failures": row["failures"] | {stage: CRASHED}}
                results.update(rows=others + rows)
                rows[place] = _round(venue, row, stage)
                results.update(rows=others + rows)
                print(summary(rows[place]))
                die_if_spoiled()
    return all(is_sound(row) and "heat" not in row["unfinished"] for row in rows)


def compiled_together(venue: Venue) -> list[list[str]]:
    """The contestants that share a process of `compile_ahead`, in the order in which the rounds need them."""
    by_jax = [name for name in _entrants(venue, "heat") if peers.library(name) == "jax"]
    later = [_entrants(venue, stage) for stage in ROUNDS if stage != "heat"]
    return [group for group in (["gpubp"], by_jax, *later) if group]
