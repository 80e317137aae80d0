"""Every eligible plan, timed at each point of the grid."""

import signal
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from bench.cuda import grid
from bench.cuda.venue import CRASHED, Venue, die_if_spoiled
from bench.peers.ours import Gpubp
from bench.race import Row, explain, is_sound
from bench.record import Record
from bench.workloads import Problem
from gpubp import devices
from gpubp.benchmark import timing
from gpubp.benchmark.workload import COST_TOLERANCE, answer_gap

_EFFORT = timing.Effort(turns=5, turn_seconds=0.02, most_units=256, patience=0.15)
_WARM_UP = (1, 2, 1, 1)  # epochs in each call, so that no graph is captured in the call that sets the length of a turn
_HUNG_SECONDS = 60  # at one point
_LAST_SECONDS = 10  # no point is begun with less time left


def _points(venue: Venue) -> list[grid.Point]:
    return (grid.toy_points if venue.rehearsal else grid.points)(devices.gpu("cuda").limits)


def _on_plan(problem: Problem, plan: str, calls: tuple[int, ...]) -> Gpubp:
    contestant = Gpubp(problem, "cuda", plan=plan)
    contestant.prepare(np.empty(0))  # gpubp shuffles for itself
    for epochs in calls:
        contestant.train(epochs)
    if contestant.net.plan != plan:
        raise RuntimeError(f"the {contestant.net.plan} plan trained instead")
    return contestant


def compile_ahead(venue: Venue, share: str, shares: str) -> bool:
    """Fill CuPy's cache of kernels, at this process's share of the points."""
    for point in _points(venue)[int(share) :: int(shares)]:
        problem = Problem.of(point.workload)
        for plan in point.plans:
            with suppress(Exception):  # it fails again in `measure`, where that is recorded
                _on_plan(problem, plan, (1,))
        die_if_spoiled()
    return True


def _time(venue: Venue, point: grid.Point, entry: Row, save: Callable[[], None]) -> None:
    """A plan is down as failed until it has run, so the record blames the right one for a crash."""
    problem, contestants, failures = Problem.of(point.workload), {}, entry["failures"]
    for plan in (plan for plan in point.plans if plan not in failures):
        failures[plan] = CRASHED
        save()
        try:
            contestants[plan] = _on_plan(problem, plan, _WARM_UP[: 1 if venue.rehearsal else None])
            del failures[plan]
        except Exception as error:
            traceback.print_exc()
            failures[plan] = explain(error)
            save()
            die_if_spoiled()
    curves = {plan: list(contestant.costs) for plan, contestant in contestants.items()}  # all have as many epochs now
    entry["unfinished"], failures["timing"] = False, CRASHED
    save()
    timings = timing.race({plan: contestant.train for plan, contestant in contestants.items()}, venue.effort(_EFFORT))
    del failures["timing"]
    for plan, epoch in timings.items():
        gap = answer_gap([curves[plan]], [curves.get("general") or next(iter(curves.values()))])
        entry["times"][plan] = epoch.per(point.workload.steps)._asdict() | {"gap": gap}
        entry["disagree"] += [] if gap <= COST_TOLERANCE else [plan]


def _blank(point: grid.Point) -> Row:
    workload = point.workload
    entry = {"layers": workload.shape, "precision": workload.precision, "batch": workload.batch}
    entry |= {"steps": workload.steps, "parameters": workload.n_weights + sum(workload.layers[1:])}
    return entry | {"default": point.default, "times": {}, "disagree": [], "failures": {}, "unfinished": True}


def measure(venue: Venue, deadline: str) -> bool:
    """Go through the points until `deadline`, by `time.time`. A process carries on where the last one was lost.

    The grid may hold more than there is time for. Only the points beside a threshold must all be reached.
    """
    results, points = Record(venue.out), _points(venue)
    entries: list[Row] = results.contents.get("grid", {}).get("points", [])
    save = partial(results.update, grid={"planned": len(points), "points": entries})
    for number, point in enumerate(points):
        if time.time() > float(deadline) - _LAST_SECONDS:
            break
        if number == len(entries):
            entries.append(_blank(point))
        if (entry := entries[number])["unfinished"]:
            signal.alarm(_HUNG_SECONDS)  # which ends the process, even inside the driver
            try:
                _time(venue, point, entry, save)
            except Exception as error:
                traceback.print_exc()
                entry["failures"]["timing"], entry["unfinished"] = explain(error), False
            signal.alarm(0)
            save()
            die_if_spoiled()
    if missed := sum(point.rank == grid.BESIDE_A_THRESHOLD for point in points[len(entries) :]):
        print(f"there was no time for {missed} points beside a threshold")
    return not missed and all(map(is_sound, entries))
