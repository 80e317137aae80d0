"""Choosing a plan, its tiles and its algorithms by timing whole steps on the card."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from time import perf_counter

import numpy as np

from gpubp_kernels.cuda import sweeps, trial
from gpubp_kernels.cuda.executor import Executor, PlanChoice
from gpubp_kernels.cuda.feed import feed_for
from gpubp_kernels.cuda.gpu import clear
from gpubp_kernels.cuda.layout import power_of_two
from gpubp_kernels.cuda.state import DeviceState
from gpubp_kernels.cuda.trainer import Trainer
from gpubp_kernels.cuda.trial import Task

_FEWEST_ROWS = 1024  # on fewer, a prediction's time goes on the host, whatever the kernels
_TURNS, _TURN_SECONDS, _TURN_STEPS = 3, 2e-3, 1024
_GAIN = 1.02  # less could be noise, so the earlier choice stays
_HOPELESS = 2  # times the best plan's time: no tile makes that up
_PATIENCE = 60  # seconds, most of them for compiling, after which no further setting is tried


def is_worthwhile(task: Task) -> bool:
    return task.work.goal.backward or task.work.capacity >= _FEWEST_ROWS


def fastest(state: DeviceState, task: Task, plans: Iterable[str]) -> PlanChoice:
    """Time each of `plans` as it is, and then the better ones with one setting changed at a time.

    The first wins a tie. It needs the network's slots to be `trial.borrowed`.
    """
    deadline, stopwatch = perf_counter() + _PATIENCE, _Stopwatch(state, task)
    times = {PlanChoice(plan): stopwatch.seconds(PlanChoice(plan)) for plan in plans}
    best = next(iter(times))
    for choice, seconds in list(times.items()):
        for name, options in (
            stopwatch.others.get(choice, {}).items() if seconds <= _HOPELESS * min(times.values()) else ()
        ):
            kept = choice.settings
            for changed in (choice._replace(settings=(*kept, (name, option))) for option in options):
                if perf_counter() < deadline:
                    times[changed] = stopwatch.seconds(changed)
                    choice = changed if times[changed] * _GAIN < times[choice] else choice
        best = choice if times[choice] * _GAIN < times[best] else best
    return best


class _Stopwatch:
    def __init__(self, state: DeviceState, task: Task) -> None:
        self._state, self._task, rng = state, task, np.random.default_rng(0)
        self._rows = task.work.capacity
        self._feed = feed_for(state, trial.rows(state.architecture, task.form, self._rows, rng), whole=True)
        state.write(0, trial.parameters(state.architecture, rng))
        if task.rule:
            clear(state.slots[1:])(state.gpu.stream)
        self.others: dict[PlanChoice, dict[str, list[int]]] = {}  # the settings that each choice might have had

    def seconds(self, choice: PlanChoice) -> float:
        """For one step or sweep; infinite if that cannot be run."""
        try:
            executor = Executor(self._state, self._task.work, choice)
            seconds = seconds_each(partial(self._run, executor))
        except Exception:
            self._state.catch_up()
            return math.inf
        self.others[choice] = dict(executor.plan.settings.others)
        return seconds

    def _run(self, executor: Executor, count: int) -> None:
        """The learning rate is 0, so that every choice meets the same weights."""
        task = self._task
        if task.rule:
            steps = trial.steps(task.rule, task.work, count, self._rows, rate=0.0, penalty=0.0, clip=float(task.clip))
            Trainer(executor, self._feed, steps).start(steps)()
            return
        for _ in range(count):
            sweeps.sweep(executor, self._feed, 1.0)


def seconds_each(run: Callable[[int], object]) -> float:
    """The least of a few turns, each long enough to hide its start. `run(count)` waits for the device."""

    def turn(count: int) -> float:
        began = perf_counter()
        run(count)
        return perf_counter() - began

    count = 1
    while True:
        seconds = min(turn(count) for _ in range(2 + _TURNS))  # the first two compile kernels and capture graphs
        if seconds >= _TURN_SECONDS or count == _TURN_STEPS:
            return seconds / count
        count = min(power_of_two(math.ceil(2 * count * _TURN_SECONDS / seconds)), _TURN_STEPS)
