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
from bench import named_rows
from bench.race import Row
from bench.record import RESULTS
from bench.runs import RUNS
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


def compare(name: str, frame: pd.DataFrame, target: str, seeds: int) -> Row:
    """Each seed's scores, and median times."""
    frame = frame.dropna(subset=target)
    tested = np.arange(len(frame)) % 5 == 4
    training, test = frame[~tested], frame[tested]
    classes = with_gpubp(training, target, 0).task == "classification"  # this also compiles the kernels
    metric = metrics.accuracy_score if classes else metrics.r2_score
    contestants: dict[str, Callable[..., Any]] = {
        "gpubp": with_gpubp,
        "MLP": partial(with_sklearn, classes, False),
        "boosting": partial(with_sklearn, classes, True),
    }
    scores: dict[str, list[float]] = {who: [] for who in contestants}
    times: dict[str, list[float]] = {who: [] for who in contestants}
    for seed in range(seeds):
        for who, fit in contestants.items():
            model, seconds = trial(partial(fit, training, target, seed))
            scores[who].append(metric(test[target], model.predict(test.drop(columns=target))))
            times[who].append(seconds)
    medians = {who: statistics.median(own) for who, own in times.items()}
    return {
        "name": name,
        "summary": "; ".join(f"{who} {statistics.mean(scores[who]):.3f} in {duration(medians[who])}" for who in scores),
        "rows": len(frame),
        "metric": "accuracy" if classes else "R2",
        "scores": scores,
        "seconds": medians,
    }


def time_reading(rows: int) -> Row:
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
        size = path.stat().st_size
        reports = (gpubp.train(path, "price", epochs=1, device="cpu", verbose=False).report for _ in range(RUNS))
        seconds = [report.seconds["reading"] for report in reports if report]
    summary = f"{rows:,} rows read and preprocessed in {', '.join(map(duration, seconds))}"
    facts = {"rows": rows, "columns": frame.shape[1], "bytes": size, "reading": seconds}
    return {"name": "a made-up CSV", "summary": summary} | facts


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.tables", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help=f"that holds any of {', '.join(TARGETS)}")
    parser.add_argument("--csv", nargs="+", default=[], metavar="FILE:TARGET", help="in place of scikit-learn's tables")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="just these tables")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--reading", type=int, metavar="ROWS", help="instead, time a made-up CSV of so many rows")
    parser.add_argument("--out", type=Path, help="by default bench/results/tables.json, or nowhere with --csv")
    options = parser.parse_args(arguments)
    chosen = (table for table in tables(options.folder, options.csv) if not options.only or table[0] in options.only)
    rows = [time_reading(options.reading)] if options.reading else (compare(*table, options.seeds) for table in chosen)
    out = options.out or (None if options.csv else RESULTS / "tables.json")
    with warnings.catch_warnings(action="ignore"):  # scikit-learn's MLP seldom converges in its default epochs
        named_rows.keep(rows, out, ["scikit-learn", "duckdb"])


if __name__ == "__main__":
    main()
