"""Score and time `gpubp.train` beside scikit-learn on real tables, all with default settings.

Every fifth row is tested on, and the others are trained on. Each contestant is given the same pandas frame, and its
time includes its preprocessing. scikit-learn's models get imputed, scaled and one-hot columns, and a scaled target.
"""

import argparse
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import compose, datasets, ensemble, impute, metrics, neural_network, pipeline, preprocessing

import gpubp
from gpubp.benchmark import machine
from gpubp.benchmark.timing import duration, repeated, stopwatch

TARGETS = {
    "penguins.csv": "species",
    "penguins_raw.csv": "Species",
    "winequality-red.csv": "quality",
    "housing.csv": "median_house_value",
    "abalone.csv": "8",
    "heart_scale": "label",
}
BUNDLED = ("breast_cancer", "diabetes", "digits", "iris", "wine")


def read(path: Path) -> pd.DataFrame:
    """By other readers than gpubp's."""
    if path.name == "heart_scale":
        x, y = datasets.load_svmlight_file(path)
        return pd.DataFrame(x.toarray()).assign(label=y).rename(columns=str)
    header = None if path.name == "abalone.csv" else 0
    return pd.read_csv(path, sep=";" if path.name.startswith("winequality") else ",", header=header).rename(columns=str)


def tables(folder: Path | None, others: Sequence[str]) -> Iterator[tuple[str, pd.DataFrame, str]]:
    """Each one's name, rows and target."""
    for name, target in TARGETS.items():
        if folder and (folder / name).exists():
            yield name, read(folder / name), target
    for name in () if others else BUNDLED:
        yield name, getattr(datasets, f"load_{name}")(as_frame=True).frame, "target"
    for other in others:
        path, _, target = other.rpartition(":")
        yield Path(path).name, read(Path(path)), target


def with_gpubp(rows: pd.DataFrame, target: str, seed: int) -> gpubp.Predictor:
    return gpubp.train(rows, target, holdout=0, seed=seed, device="cpu", verbose=False)


def with_sklearn(classes: bool, boosting: bool, rows: pd.DataFrame, target: str, seed: int) -> Any:
    numbers = pipeline.make_pipeline(impute.SimpleImputer(strategy="median"), preprocessing.StandardScaler())
    words = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False, max_categories=100)
    columns = compose.make_column_transformer(
        (numbers, compose.make_column_selector(dtype_include="number")), remainder=words
    )
    module, family = (ensemble, "HistGradientBoosting") if boosting else (neural_network, "MLP")
    model = getattr(module, family + ("Classifier" if classes else "Regressor"))(random_state=seed)
    if not classes:
        model = compose.TransformedTargetRegressor(model, transformer=preprocessing.StandardScaler())
    return pipeline.make_pipeline(columns, model).fit(rows.drop(columns=target), rows[target])


def trial(fit: Callable[[], Any]) -> tuple[Any, float]:
    """The fitted model, and its seconds."""
    models = []
    seconds = stopwatch(repeated(lambda: models.append(fit())))
    return models[0], seconds


def compare(name: str, frame: pd.DataFrame, target: str, seeds: int) -> str:
    """A row of the report: mean scores over the seeds, and median times."""
    frame = frame.dropna(subset=target)
    tested = np.arange(len(frame)) % 5 == 4
    training, test = frame[~tested], frame[tested]
    classes = with_gpubp(training, target, 0).task == "classification"  # this also compiles the kernels
    metric = metrics.accuracy_score if classes else metrics.r2_score
    contestants: list[Callable[..., Any]] = [with_gpubp]
    contestants += [partial(with_sklearn, classes, boosting) for boosting in (False, True)]
    scores: list[list[float]] = [[] for _ in contestants]
    times: list[list[float]] = [[] for _ in contestants]
    for seed in range(seeds):
        for index, fit in enumerate(contestants):
            model, seconds = trial(partial(fit, training, target, seed))
            scores[index].append(metric(test[target], model.predict(test.drop(columns=target))))
            times[index].append(seconds)
    cells = [name, f"{len(frame):,}", "accuracy" if classes else "R2"]
    cells += [f"{statistics.mean(scores[0]):.3f} ({min(scores[0]):.3f})"]
    cells += [f"{statistics.mean(peer):.3f}" for peer in scores[1:]]
    cells += [duration(statistics.median(seconds)) for seconds in times]
    return f"| {' | '.join(cells)} |"


def time_reading(rows: int) -> str:
    """On a made-up CSV: an identifier, a date, three categories, ten numbers with some empty cells, and a target."""
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(rows, 10))
    frame = pd.DataFrame(np.where(rng.random(numbers.shape) < 0.01, np.nan, numbers.round(4))).add_prefix("number")
    frame.insert(0, "id", np.arange(rows))
    frame["date"] = np.datetime64("2020-01-01") + rng.integers(0, 1500, rows)
    for levels in (3, 10, 30):
        frame[f"category{levels}"] = np.array([f"level {level}" for level in range(levels)])[rng.choice(levels, rows)]
    frame["price"] = (numbers[:, 0] * numbers[:, 1] + numbers[:, 2]).round(3)
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(path := Path(folder, "table.csv"), index=False)
        size, report = path.stat().st_size, gpubp.train(path, "price", device="cpu", verbose=False).report
    assert report
    return (
        f"{rows:,} rows of {frame.shape[1]} columns, {size / 1e6:.0f} MB: read and preprocessed in "
        f"{duration(report.seconds['reading'])}, trained in {duration(report.seconds['training'])}; {report.score}"
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.tables", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help=f"that holds any of {', '.join(TARGETS)}")
    parser.add_argument("--csv", nargs="+", default=[], metavar="FILE:TARGET", help="in place of scikit-learn's tables")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="just these tables")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--reading", type=int, metavar="ROWS", help="instead, time a made-up CSV of so many rows")
    options = parser.parse_args(arguments)
    print(machine.describe(["scikit-learn", "duckdb"]))
    if options.reading:
        print(time_reading(options.reading))
        return
    print("| Table | Rows | Score | gpubp (worst seed) | MLP | Boosting | gpubp's time | MLP's | Boosting's |")
    print("|---" * 9 + "|")
    with warnings.catch_warnings(action="ignore"):  # scikit-learn's MLP seldom converges in its default epochs
        for name, frame, target in tables(options.folder, options.csv):
            if not options.only or name in options.only:
                print(compare(name, frame, target, options.seeds), flush=True)


if __name__ == "__main__":
    main()
