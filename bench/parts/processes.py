"""What takes a process of its own to measure: start-up, peak memory, and two fits at once."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from bench import ROOT, peers, workloads
from bench.parts.child import digits_workload
from bench.parts.settings import Settings
from bench.peers.contestant import Contestant
from bench.race import Row, describe, standings
from bench.workloads import Problem
from gpubp.benchmark.timing import Effort, Timing, race, repeated, stopwatch
from gpubp.benchmark.workload import Workload

_PLAIN = ("jax", "torch eager", "sklearn")  # the quickest to start, and the smallest, of each library


def _child(*arguments: object, cache: str | None = None) -> str:
    command = [sys.executable, "-m", "bench.parts.child", *map(str, arguments)]
    environment = os.environ | ({"NUMBA_CACHE_DIR": cache} if cache else {})
    return subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


def startup(settings: Settings) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:

        def start(name: str, hidden: tuple[int, ...]) -> None:
            _child("start", name, *hidden, cache=folder)

        def once(label: str, hidden: tuple[int, ...], limit: float) -> Row:
            before = set(Path(folder).rglob("*"))
            seconds = stopwatch(repeated(partial(start, "gpubp", hidden)))
            new = sum(path.is_file() for path in set(Path(folder).rglob("*")) - before)
            row = describe(digits_workload(hidden)) | standings({"gpubp": Timing.of([seconds])})
            return row | {"workload": label, "limit": limit, "new_kernels": new}

        yield once("empty cache", (128,), 5)
        runs = {name: repeated(partial(start, name, (128,))) for name in settings.names(_PLAIN)}
        timings = race(runs, settings.effort(Effort(turns=3, most_units=1)))
        yield describe(digits_workload((128,))) | standings(timings) | {"workload": "warm cache", "limit": 2}
        yield once("new layer sizes", (300, 77, 9), 2)


def memory(settings: Settings) -> Iterator[Row]:
    """It reads Linux's record of a process's peak."""
    for name in ("tiny",) if settings.toy else ("medium", "wide"):
        workload = settings.sized(workloads.CPU[name].workload)
        workload = replace(workload, steps=min(workload.steps, 4)) if name == "wide" else workload
        with tempfile.TemporaryDirectory() as folder:
            x, y = workload.random_rows()
            workload.network().fit(x, y, 1, workload.batch)  # so that the child finds its kernels compiled
            np.savez(path := Path(folder) / "rows.npz", x=x, y=y)
            sizes = {peer: int(_child("memory", peer, name, workload.batch, path)) for peer in settings.names(_PLAIN)}
        yield describe(workload) | {"workload": name, "bytes": sizes, "data_bytes": x.nbytes}


@cache
def _runner(workload: Workload, number: int) -> Contestant:
    contestant = peers.make("gpubp", Problem.of(workload))
    contestant.prepare(np.empty(0))
    return contestant


def _fit(workload: Workload, number: int, epochs: int) -> None:
    _runner(workload, number).train(epochs)


def _two_fits(pools: list[Executor], workload: Workload, together: bool, epochs: int) -> None:
    fits = (pool.submit(_fit, workload, number, epochs) for number, pool in enumerate(pools))
    for fit in list(fits) if together else fits:
        fit.result()


def concurrent(settings: Settings) -> Iterator[Row]:
    spawn = multiprocessing.get_context("spawn")
    for kind, pool in (("processes", partial(ProcessPoolExecutor, mp_context=spawn)), ("threads", ThreadPoolExecutor)):
        with ExitStack() as stack:
            pools: list[Executor] = [stack.enter_context(pool(1)) for _ in range(2)]
            for name in ("tiny",) if settings.toy else ("tiny", "medium"):
                workload = settings.sized(workloads.CPU[name].workload)
                workload = replace(workload, steps=max(2, workload.steps // 4)) if name == "medium" else workload
                ways = {"one after the other": False, "at once": True}
                runs = {way: partial(_two_fits, pools, workload, together) for way, together in ways.items()}
                timings = race(runs, settings.effort(Effort(turns=5, turn_seconds=0.2)))
                yield describe(workload) | {
                    "workload": f"{name}, {kind}",
                    "times": {way: t._asdict() for way, t in timings.items()},
                    "ratio": timings["at once"].median / timings["one after the other"].median,
                }
    _runner.cache_clear()
