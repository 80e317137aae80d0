"""The benchmarks of the estimators, ranks and memory maps, at small sizes. No result depends on a time."""

import importlib.util
import sys

import numpy as np
import pandas as pd
import pytest
from processes import ENVIRONMENT, lacking, mpiexec, run_python

from bench import estimators, large_data
from bench.record import Record


def test_the_estimators_race_and_a_second_run_replaces_its_row(tmp_path):
    size = np.random.default_rng(0).uniform(50, 200, 1000)
    table = {"size": np.where(size < 52, np.nan, size), "place": np.where(size > 99, "bay", "inland")}
    pd.DataFrame(table | {"median_house_value": 2000 * size}).to_csv(tmp_path / "houses.csv", index=False)
    common = ["--housing", str(tmp_path / "houses.csv"), "--epochs", "60", "--out", str(tmp_path / "out.json")]
    estimators.main(["housing", "dropout", "--workloads", "tiny", "--turns", "1", *common])
    estimators.main(["housing", "--dtypes", "float64", "--turns", "2", *common])
    single, double, dropout = Record(tmp_path / "out.json").rows
    assert (len(single["scores"]["gpubp"]), len(double["scores"]["gpubp"])) == (1, 2)
    assert min(*double["scores"]["gpubp"], *double["scores"]["sklearn"]) > 0.8
    assert dropout["name"] == "dropout 0.2 on tiny"


def test_two_ranks_and_pytorch_follow_one_rank_s_costs(tmp_path):
    if not importlib.util.find_spec("torch"):
        lacking("PyTorch")
    job = run_python("-m", "bench.ranks", "--toy", "--turns", 1, "--out", tmp_path / "out.json", launcher=mpiexec(2))
    assert job.returncode == 0, job.stderr
    (row,) = Record(tmp_path / "out.json").rows
    assert row["cost_gap"] < 1e-5


@pytest.mark.skipif(sys.platform != "linux", reason="only on Linux does RLIMIT_DATA count all private memory")
def test_data_of_four_times_a_memory_cap_trains_under_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])
    try:
        row = large_data.under_cap("float32", 500 * 10**6, tmp_path)
    finally:
        (tmp_path / "x.npy").unlink(missing_ok=True)  # pytest would keep its 2 GB
    assert row["bytes"] >= 4 * row["cap"]
    assert row["accuracy"] > 0.9
