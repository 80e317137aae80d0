"""One race: gpubp and its peers do the same work in turns, and their answers are compared."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from bench import peers
from bench.peers.contestant import Contestant, UnsupportedError
from bench.workloads import Problem, row_orders
from gpubp.benchmark import timing
from gpubp.benchmark.timing import Effort, Timing, duration
from gpubp.benchmark.workload import COST_TOLERANCE, cost_gap

Row = dict[str, Any]  # one line of results, as JSON holds it


class Field:
    """The contestants of one race. A peer that fails is recorded, and the others carry on."""

    def __init__(self, names: Iterable[str], problem: Problem, device: str = "cpu") -> None:
        self.problem = problem
        self.contestants: dict[str, Contestant] = {}
        self.failures: dict[str, str] = {}
        for name in names:
            try:
                self.contestants[name] = peers.make(name, problem, device)
            except Exception as error:
                self.fail(name, error)

    def fail(self, name: str, error: Exception) -> None:
        if name == "gpubp":
            raise error
        if not isinstance(error, UnsupportedError):
            self.failures[name] = f"{type(error).__name__}: {error}"[:400]
            print(f"{name} failed: {self.failures[name]}", file=sys.stderr)

    def train(self, effort: Effort) -> Row:
        """Time a step, from whole calls of up to `effort.most_units` epochs."""
        workload = self.problem.workload
        # Beyond the turns, a call warms up, and calls of at least doubling length find the length of a turn.
        orders = row_orders(workload, 1 + (effort.turns + 2) * effort.most_units)
        for contestant in self.contestants.values():
            contestant.prepare(orders)
        timings = timing.race({name: c.train for name, c in self.contestants.items()}, effort, self.fail)
        ours = self.contestants["gpubp"].costs
        gaps = {name: cost_gap(self.contestants[name].costs, ours) for name in timings}
        per_step = {name: epoch.per(workload.steps) for name, epoch in timings.items()}
        return self.row(per_step, gaps, COST_TOLERANCE) | {"cost": ours[-1], "flop": workload.flop}

    def row(self, timings: Mapping[str, Timing], gaps: Mapping[str, float], tolerance: float) -> Row:
        """`gaps` holds each contestant's relative distance from gpubp's answer."""
        workload = self.problem.workload
        rivals = {name: t.median for name, t in timings.items() if peers.library(name) != "gpubp"}
        best = min(rivals, key=rivals.__getitem__, default=None)
        return {
            "layers": workload.shape,
            "batch": workload.batch,
            "rows": workload.rows,
            "activation": workload.activation,
            "objective": workload.cost,
            "optimizer": type(workload.optimizer).__name__,
            "precision": workload.precision,
            "data": self.problem.source,
            "times": {name: t._asdict() | {"gap": gaps[name]} for name, t in timings.items()},
            "best_peer": best,
            "speedup": best and rivals[best] / timings["gpubp"].median,
            "disagree": [name for name in timings if not gaps[name] <= tolerance],
            "failures": self.failures,
        }


def summary(row: Row) -> str:
    """A row as it is printed while the benchmark runs."""
    lines = [f"{row['workload']}: {row['layers']}, batch {row['batch']}, {row['activation']}, {row['precision']}"]
    for name, figures in row["times"].items():
        t = Timing(*(figures[field] for field in Timing._fields))
        line = f"  {name:<21}{duration(t.median):>9} ±{t.spread:4.0%}  compile {t.compile:5.2f} s"
        line += f"  gap {figures['gap']:7.1e}"
        if "flop" in row:
            line += f"{row['flop'] / t.median / 1e9:9.1f} GFLOP/s"
        if "ceiling" in row:
            line += f"{row['flop'] / t.median / row['ceiling']:6.0%} of the limit"
        lines.append(line + ("  DISAGREES" if name in row["disagree"] else ""))
    if row.get("density"):
        lines.append("  non-zero activations: " + ", ".join(f"{share:.0%}" for share in row["density"]))
    if row["best_peer"]:
        lines.append(f"  {row['speedup']:.2f}x {row['best_peer']} (target {row['target']:g}x)")
    return "\n".join(lines)
