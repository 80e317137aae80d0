"""One race: gpubp and its peers do the same work in turns, and their answers are compared."""

import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial, reduce
from typing import Any

import numpy as np

from bench import isa, peers
from bench.peers.contestant import Contestant, UnsupportedError
from bench.workloads import Problem, row_orders
from gpubp.benchmark import timing
from gpubp.benchmark.timing import Effort, Run, Timing, amount, duration, repeated
from gpubp.benchmark.workload import COST_TOLERANCE, Workload, answer_gap, cost_gap

Row = dict[str, Any]  # one line of results, as JSON holds it

_CHUNK = 2000
_CLOSE = 1.3
_ANSWER_TOLERANCE = 2e-3  # a float32 sum over 60,000 rows that mostly cancels, with a ReLU or two on the other side


class Field:
    """The contestants of one race. A peer that fails is recorded, and the others carry on."""

    def __init__(
        self, names: Iterable[str], problem: Problem, device_of: Callable[[str], str] = lambda name: "cpu"
    ) -> None:
        self.problem, self._device_of = problem, device_of
        self.contestants: dict[str, Contestant] = {}
        self.failures: dict[str, str] = {}
        self._prepared: set[str] = set()
        self._enter(names)

    def _enter(self, names: Iterable[str]) -> None:
        for name in (name for name in names if name not in self.contestants):
            try:
                self.contestants[name] = peers.make(name, self.problem, self._device_of(name))
            except Exception as error:
                self.fail(name, error)

    def fail(self, name: str, error: Exception) -> None:
        if name == "gpubp":
            raise error
        if not isinstance(error, UnsupportedError):
            self.failures[name] = explain(error)
            print(f"{name} failed: {self.failures[name]}", file=sys.stderr)

    def _race(self, runs: Mapping[str, Run], effort: Effort) -> dict[str, Timing]:
        return timing.race(runs, effort, self.fail, _counted(runs))

    def train(self, effort: Effort, first_epoch: bool = False, names: Iterable[str] | None = None) -> Row:
        """Time a step, in calls of whole epochs. Compare the last epoch's cost, or the first's.

        With `names`, only those race. The new ones among them enter, and the others carry on from their last race.
        """
        # Beyond the turns, a call warms up, and calls of at least doubling length find the length of a turn.
        ready = self._ready(names, 2 if first_epoch else 1 + (effort.turns + 2) * effort.most_units)
        return self._steps({name: contestant.train for name, contestant in ready.items()}, effort, first_epoch)

    def train_long(self, epochs: int, effort: Effort, names: Iterable[str] | None = None) -> Row:
        """Time a step, in calls of so many epochs of one full batch. Compare the cost at the first call's end."""
        calls = {name: repeated(partial(c.train_long, epochs)) for name, c in self._ready(names, 1).items()}
        return self._steps(calls, effort, first_only=True, epochs=epochs)

    def _ready(self, names: Iterable[str] | None, epochs: int) -> dict[str, Contestant]:
        """Those that have their rows, and the orders of so many epochs."""
        names = list(names or self.contestants)
        self._enter(names)
        orders = row_orders(self.problem.workload, epochs)
        for name in (name for name in self.contestants if name not in self._prepared):
            try:
                self.contestants[name].prepare(orders)
                self._prepared.add(name)
            except Exception as error:
                self.fail(name, error)
        return {name: self.contestants[name] for name in names if name in self._prepared}

    def stream(self, effort: Effort) -> Row:
        """Time a step that is a call of its own. Compare the first epoch's cost: small batches amplify rounding."""
        x, y, steps = self.problem.x, self.problem.y, self.problem.workload.steps
        batches = list(zip(np.split(x, steps), np.split(y, steps), strict=True))
        epochs = {name: repeated(partial(c.stream, batches)) for name, c in self.contestants.items()}
        return self._steps(epochs, effort, first_only=True)

    def _steps(self, runs: Mapping[str, Run], effort: Effort, first_only: bool, epochs: int = 1) -> Row:
        """A run's unit is so many `epochs`."""
        workload, timings = self.problem.workload, self._race(runs, effort)
        ours = self.contestants["gpubp"].costs[: epochs if first_only else None]
        gaps = {name: cost_gap(self.contestants[name].costs, ours) for name in timings}
        per_step = {name: unit.per(epochs * workload.steps) for name, unit in timings.items()}
        return self.row(per_step, gaps, COST_TOLERANCE) | {"cost": ours[-1], "flop": workload.flop}

    def call(self, method: str, effort: Effort) -> Row:
        """Time `predict`, `evaluate` or `gradients` on all of the problem's rows.

        One row arrives as a NumPy array, as a request does. Many are in each library's own arrays beforehand, and
        peers take them both whole and in chunks that stay in the cache.
        """
        arrays = (self.problem.x,) if method == "predict" else (self.problem.x, self.problem.y)
        rows, calls = len(self.problem.x), dict[str, Callable[[], Any]]()
        for name, contestant in self.contestants.items():
            function = getattr(contestant, method)
            calls[name] = partial(function, *(arrays if rows == 1 else map(contestant.put, arrays)))
            if name != "gpubp" and rows > _CHUNK and not rows % _CHUNK:
                chunks = [[contestant.put(a[i : i + _CHUNK]) for a in arrays] for i in range(0, rows, _CHUNK)]
                calls[f"{name}, chunks"] = partial(_in_chunks, function, chunks)
        timings = self._race({name: repeated(call) for name, call in calls.items()}, effort)
        answers = {name: [calls[name]()] if method == "predict" else calls[name]() for name in timings}
        gaps = {name: answer_gap(answer, answers["gpubp"]) for name, answer in answers.items()}
        return self.row(timings, gaps, _ANSWER_TOLERANCE)

    def row(self, timings: Mapping[str, Timing], gaps: Mapping[str, float], tolerance: float) -> Row:
        """`gaps` holds each contestant's relative distance from gpubp's answer."""
        row = describe(self.problem.workload, self.problem.source) | standings(timings)
        for name, gap in gaps.items():
            row["times"][name]["gap"] = gap
        return row | {"disagree": [name for name in gaps if not gaps[name] <= tolerance], "failures": self.failures}


def explain(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:400]


def describe(workload: Workload, source: str = "random rows") -> Row:
    return {
        "layers": workload.shape,
        "batch": workload.batch,
        "rows": workload.rows,
        "activation": workload.activation,
        "objective": workload.cost,
        "optimizer": type(workload.optimizer).__name__,
        "precision": workload.precision,
        "data": source,
    }


def _counted(names: Iterable[str]) -> list[str]:
    """The peers whose times count. Forms that escape the hold to AVX2 do not, but ONNX Runtime has no other."""
    rivals = [name for name in names if peers.library(name) != "gpubp"]
    return [name for name in rivals if not isa.escapes(name) or peers.library(name) == "onnxruntime"] or rivals


def standings(timings: Mapping[str, Timing]) -> Row:
    """Everyone's time, and how many times as fast as the best peer gpubp was."""
    best = min(_counted(timings), key=lambda name: timings[name].median, default=None)
    times = {name: t._asdict() | ({"unheld": True} if isa.escapes(name) else {}) for name, t in timings.items()}
    return {"times": times, "best_peer": best, "speedup": best and timings[best].median / timings["gpubp"].median}


def timing_of(figures: Mapping[str, Any]) -> Timing:
    """An entry of a row's "times"."""
    return Timing(*(figures[field] for field in Timing._fields))


def _in_chunks(function: Callable[..., Any], chunks: list[list[Any]]) -> Any:
    """Outputs are joined, and lists of means are averaged."""
    answers = (function(*chunk) for chunk in chunks)
    if len(chunks[0]) == 1:
        return np.concatenate(list(answers))
    totals = reduce(lambda sums, more: [a + b for a, b in zip(sums, more, strict=True)], answers)
    return [total / len(chunks) for total in totals]


def is_sound(row: Row) -> bool:
    return not (row.get("disagree") or row.get("failures"))


def with_faults_of(other: Row, row: Row) -> Row:
    disagree = sorted({*other["disagree"], *row["disagree"]})
    return row | {"disagree": disagree, "failures": other["failures"] | row["failures"]}


def final(heat: Row, newcomers: Iterable[str], race: Callable[[list[str]], Row]) -> Row:
    """Race gpubp and the best peer of `heat` again, beside contestants that are slow to compile."""
    winner = [heat["best_peer"].partition(",")[0]] if heat["best_peer"] else []
    row = race(["gpubp", *winner, *newcomers])
    return heat | with_faults_of(heat, row) | {"times": heat["times"] | row["times"]}


def sparing_compilation(names: list[str], race: Callable[[list[str]], Row]) -> Row:
    """torch.compile takes many seconds for each shape, so it enters only where eager PyTorch comes close."""
    heat = race([name for name in names if name != "torch compiled"])
    medians = {name: figures["median"] for name, figures in heat["times"].items()}
    eager = [median for name, median in medians.items() if name.startswith("torch eager")]
    if "torch compiled" not in names or (eager and min(eager) > _CLOSE * medians[heat["best_peer"]]):
        return heat
    return final(heat, ["torch compiled"], race)


def summary(row: Row) -> str:
    """A row as it is printed while the benchmark runs."""
    about = "{layers}, batch {batch}, {activation}, {objective}, {optimizer}, {precision}, {data}"
    lines = [f"{row['workload']}: {about.format(**row)}"]
    for name, figures in row.get("times", {}).items():
        t = timing_of(figures)
        line = f"  {name:<27}{duration(t.median):>8} ±{t.spread:4.0%}  compile {t.compile:5.2f} s"
        if "gap" in figures:
            line += f"  gap {figures['gap']:7.1e}"
        if figures.get("plan"):
            line += f"  {figures['plan']} plan"
        if "ceiling" in row:
            rate = row["flop"] / t.median
            line += f"{rate / 1e9:10.1f} GFLOP/s{rate / row['ceiling']:6.0%} of the limit"
        line += "  not held to AVX2" if figures.get("unheld") else ""
        lines.append(line + ("  DISAGREES" if name in row.get("disagree", ()) else ""))
    lines += [f"  {name:<27}{amount(size):>8}" for name, size in row.get("bytes", {}).items()]
    if "density" in row:
        lines.append("  non-zeros by layer: " + ", ".join(f"{share:.0%}" for share in row["density"]))
    if "new_kernels" in row:
        lines.append(f"  kernels compiled: {row['new_kernels']}")
    if "ratio" in row:
        lines.append(f"  ratio {row['ratio']:.2f}")
    if row.get("best_peer"):
        target = f" (target {row['target']:g}x)" if "target" in row else ""
        lines.append(f"  {row['speedup']:.2f}x {row['best_peer']}{target}")
    return "\n".join(lines)
