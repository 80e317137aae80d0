"""The one stopwatch. Contestants take turns, so that a machine whose speed drifts treats them all alike."""

import gc
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

Run = Callable[[int], object]  # does so many units of work, and returns only when the device has finished them

_QUIET_WINDOW = 0.012  # longer than a scheduler tick, which is how often other threads' CPU time is counted
_LONGEST_SPIN = 0.5
_STEADY_SPREAD = 0.25
_HOPELESS = (3.0, 1.5)  # times the leader's time, in the best of one turn and of more


class Timing(NamedTuple):
    """Seconds for one unit of work."""

    median: float
    low: float  # the first quartile of the turns
    high: float  # the third
    compile: float  # what the first call took beyond the median: compilation, graph capture and allocation
    turns: int

    @staticmethod
    def of(turns: Sequence[float], first_call: float = 0.0) -> "Timing":
        low, median, high = np.quantile(turns, [0.25, 0.5, 0.75]).tolist()
        return Timing(median, low, high, max(0.0, first_call - median), len(turns))

    @property
    def spread(self) -> float:
        """Half the range between the quartiles, as a share of the median."""
        return (self.high - self.low) / 2 / self.median

    @property
    def steady(self) -> bool:
        """Whether the turns agree well enough for their median to be a measurement."""
        return self.spread <= _STEADY_SPREAD

    def __str__(self) -> str:
        return f"{duration(self.median)} ±{self.spread:.0%}"

    def per(self, parts: float) -> "Timing":
        """The timing of one of a unit's equal parts."""
        return self._replace(median=self.median / parts, low=self.low / parts, high=self.high / parts)


class Effort(NamedTuple):
    """How long a race goes on."""

    turns: int = 7
    turn_seconds: float = 0.1  # a turn does as many units as fit in this time, and at least one
    most_units: int = 1 << 20
    patience: float = 4.0  # a contestant that has used this many seconds leaves, once it has had `least_turns`
    least_turns: int = 3
    culls: bool = False  # whether rivals leave once they are too far behind to be the best


BRIEF = Effort(turns=5, turn_seconds=0.02, patience=0.3)


def repeated(call: Callable[[], object]) -> Run:
    """A run whose unit is one `call`."""

    def run(count: int) -> None:
        for _ in range(count):
            call()

    return run


def settle() -> None:
    """Wait until this process's threads are asleep. Thread pools spin after their work, and would slow the next."""
    deadline = time.perf_counter() + _LONGEST_SPIN
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(_QUIET_WINDOW)
        if time.process_time() - used < _QUIET_WINDOW / 10:
            return


def stopwatch(run: Run, count: int = 1) -> float:
    """Seconds for `count` units, on a quiet process and with the garbage collector paused."""
    settle()
    collecting = gc.isenabled()
    gc.disable()
    try:
        began = time.perf_counter()
        run(count)
        return time.perf_counter() - began
    finally:
        if collecting:
            gc.enable()


@dataclass(eq=False)
class _Lane:
    run: Run
    first: float
    count: int = 1
    samples: list[float] = field(default_factory=list)

    def take_turn(self, effort: Effort) -> None:
        seconds = stopwatch(self.run, self.count)
        while not self.samples and seconds < effort.turn_seconds / 2 and self.count < effort.most_units:
            self.count = min(int(self.count * effort.turn_seconds / seconds), effort.most_units)
            seconds = stopwatch(self.run, self.count)
        self.samples.append(seconds / self.count)

    def done(self, effort: Effort) -> bool:
        return len(self.samples) >= effort.least_turns and sum(self.samples) * self.count > effort.patience


def _hopeless(rivals: Collection[_Lane]) -> list[_Lane]:
    """Each is judged by its best turn, against the leader's median."""
    leader = min((float(np.median(lane.samples)) for lane in rivals), default=math.inf)
    return [lane for lane in rivals if min(lane.samples) > _HOPELESS[len(lane.samples) > 1] * leader]


def race(
    runs: Mapping[str, Run],
    effort: Effort,
    failed: Callable[[str, Exception], object] | None = None,
    rivals: Collection[str] = (),
    deadline: float = math.inf,
) -> dict[str, Timing]:
    """Warm up every run, then time them in turns. With `failed`, one whose first call raises is left out.

    Of the `rivals`, only the best matters. After `deadline`, on `time.perf_counter`, two rounds are enough.
    """
    lanes = {}
    for name, run in runs.items():
        try:
            lanes[name] = _Lane(run, stopwatch(run))
        except Exception as error:
            if failed is None:
                raise
            failed(name, error)
    order = list(lanes.values())
    for turn in range(effort.turns):
        behind = _hopeless([lanes[name] for name in rivals if name in lanes and lanes[name].samples])
        for lane in order:
            if not (lane.done(effort) or (effort.culls and lane in behind)):
                lane.take_turn(effort)
        if turn and time.perf_counter() > deadline:
            break
        order = order[1:] + order[:1]
    return {name: Timing.of(lane.samples, lane.first) for name, lane in lanes.items()}


def amount(size: float) -> str:
    """Bytes, in three digits and a unit."""
    unit, scale = ("kB", 1e3) if size < 999.5e3 else ("MB", 1e6) if size < 999.5e6 else ("GB", 1e9)
    return f"{size / scale:.3g} {unit}"


def duration(seconds: float) -> str:
    """Three digits and a unit."""
    for unit, size in (("ns", 1e-9), ("us", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:.3g} s"
