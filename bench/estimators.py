"""gpubp's regressor beside scikit-learn's on California housing, and what dropout adds to a step."""

import argparse
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.preprocessing import StandardScaler

from bench import named_rows, workloads
from bench.parts.estimators import Split, Task, race_fits
from bench.race import Row, timing_of
from bench.record import RESULTS
from gpubp.benchmark import timing
from gpubp.benchmark.timing import Effort, duration

PARTS = ("housing", "dropout")
DROPOUT_RATE, DROPOUT_TARGET = 0.2, 0.15


def housing(path: Path, epochs: int) -> Task:
    """Every fifth row is a test row. Empty cells take the training median, and the category is one-hot."""
    frame = pd.get_dummies(pd.read_csv(path)).astype(float)
    test = np.arange(len(frame)) % 5 == 4
    y = frame.pop("median_house_value").to_numpy()
    x = np.ascontiguousarray(frame.fillna(frame[~test].median()))
    scaled, y_scaled = StandardScaler().fit(x[~test]).transform(x), (y - y[~test].mean()) / y[~test].std()
    raw, prepared = (Split(a[~test], b[~test], a[test], b[test]) for a, b in ((x, y), (scaled, y_scaled)))
    return Task("housing", "MLPRegressor", raw, prepared, epochs)


def race_housing(task: Task, dtype: str, turns: int) -> Row:
    row = race_fits(task, dtype, Effort(turns, most_units=1, least_turns=turns))
    each = (
        f"{name} {timing_of(figures)} an epoch, test score {statistics.mean(row['scores'][name]):.4f}"
        for name, figures in row["times"].items()
    )
    summary = f"{row['speedup']:.2f}x in fits of {task.epochs} epochs; {'; '.join(each)}"
    return {"name": row["workload"], "summary": summary} | row


def race_dropout(name: str, images: Path, turns: int) -> Row:
    problem = workloads.named_problem(workloads.CPU[name], images)
    workload, x, y = problem.workload, problem.x[: problem.workload.rows], problem.y[: problem.workload.rows]

    def training(rate: float) -> timing.Run:
        net = workload.network()
        net.set_parameters(problem.weights, problem.biases)
        return lambda epochs: net.fit(x, y, epochs, workload.batch, workload.optimizer, dropout=rate)

    epoch = timing.race({"without": training(0.0), "with": training(DROPOUT_RATE)}, Effort(turns))
    plain, dropped = (epoch[key].per(workload.steps) for key in ("without", "with"))
    added = dropped.median / plain.median - 1
    return {
        "name": f"dropout {DROPOUT_RATE} on {name}",
        "summary": f"{added:+.0%} (target at most {DROPOUT_TARGET:+.0%}); a step takes {duration(dropped.median)} "
        f"±{dropped.spread:.0%} against {duration(plain.median)} ±{plain.spread:.0%}",
        "added": added,
        "step": {"without": plain._asdict(), "with": dropped._asdict()},
    }


def races(options: argparse.Namespace) -> Iterator[Row]:
    for part in options.parts or [part for part in PARTS if part != "housing" or options.housing]:
        if part == "dropout":
            yield from (race_dropout(name, options.images, 3 * options.turns) for name in options.workloads)
        else:
            task = housing(options.housing, options.epochs)
            yield from (race_housing(task, dtype, options.turns) for dtype in options.dtypes)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.estimators", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all that have their data")
    add("--images", type=Path, default=workloads.FASHION_MNIST, help="the folder of Fashion-MNIST")
    add("--housing", type=Path, metavar="CSV", help="the California housing table, with ocean_proximity")
    add("--dtypes", nargs="+", choices=["float32", "float64"], default=["float32", "float64"])
    add("--epochs", type=int, default=100, help="in each fit")
    add("--turns", type=int, default=3, help="timed fits of each estimator, after one that warms up")
    add("--workloads", nargs="+", choices=workloads.CPU, default=list(workloads.CPU)[:5], help="for dropout")
    add("--out", type=Path, default=RESULTS / "estimators.json")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    if "housing" in options.parts and not options.housing:
        parser.error("housing needs --housing CSV")
    named_rows.keep(races(options), options.out, ["scikit-learn"])


if __name__ == "__main__":
    main()
