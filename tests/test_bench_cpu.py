"""The CPU benchmark at toy size, from its command line to its report. No result depends on a time."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from processes import run_python

from bench import ROOT, cells, cpu, isa, peers, report, runs, tables, workloads
from bench.cpu_blocks import cpu_blocks
from bench.feature_blocks import feature_blocks
from bench.parts import estimators, training
from bench.peers.ours import Gpubp
from bench.race import Field, describe, sparing_compilation, standings
from bench.record import Record
from bench.workloads import Problem
from gpubp.benchmark import machine, timing
from gpubp.benchmark.timing import Timing
from gpubp.benchmark.workload import Workload


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(training, "cpu_flops", lambda precision: 1e9)
    monkeypatch.setattr(timing, "settle", lambda: None)


def run(path, *parts, rivals=("sklearn",)):
    return cpu.main(["--seed", "4", "--shapes", "1", "--toy", *parts, "--out", str(path), "--peers", *rivals])


def test_the_parts_fill_a_page_and_a_chart(tmp_path):
    results, page, chart = (tmp_path / name for name in ("cpu-avx2.json", "page.md", "chart.png"))
    parts = ["tiny", "float64", "shapes", "latency", "bulk", "online", "scaling", "sparse"]
    assert run(results, *parts) == 0
    assert run(results, "tiny") == 0  # replaces its own row, and keeps the others
    assert [row["part"] for row in Record(results).rows] == [*parts[:4], "bulk", "bulk", *parts[4:]]

    page.write_text("Before\n<!-- bench: training -->\nstale\n<!-- /bench -->\nAfter\n")
    assert report.main([str(page), "--results", str(tmp_path), "--chart", str(chart)]) == 0
    text = page.read_text(encoding="utf-8")
    assert text.startswith("Before\n<!-- bench: training -->\n\n| Workload |")
    assert text.endswith("\n<!-- /bench -->\nAfter\n")
    assert "| tiny |" in text
    assert "stale" not in text
    assert chart.stat().st_size


def test_a_run_is_made_part_by_part_and_keeps_the_others(tmp_path):
    path = tmp_path / "cpu.json"
    for arguments in (["shapes"], ["shapes", "--shapes", "2"], ["shapes", "--run", "2", "--seed", "5"]):
        assert run(path, *arguments, rivals=()) == 0
    assert [(row["run"], row["seed"]) for row in Record(path).rows] == [(1, 4), (1, 4), (2, 5)]
    assert run(path, "shapes", "short-epochs", "--seed", "6", rivals=()) == 0
    assert [(row["run"], row.get("seed")) for row in Record(path).rows] == [(1, None), (1, 6), (2, 5)]


def test_the_estimators_race_on_images(tmp_path, monkeypatch):
    split = estimators.Split(*Workload((6, 3), 200, 1).random_rows() * 2)
    task = estimators.Task("Fashion-MNIST", "MLPClassifier", split, split, 20)
    monkeypatch.setattr(estimators, "fashion", lambda folder: task)
    assert run(tmp_path / "cpu-avx2.json", "estimators") == 0
    assert "| Fashion-MNIST, float64, AVX2 | 2 |" in feature_blocks(tmp_path)["estimators"]


def test_jax_scans_xor_s_epochs_to_the_same_costs():
    pytest.importorskip("jax")
    problem = workloads.named_problem(workloads.CPU["xor"], workloads.FASHION_MNIST)
    field = Field(["gpubp", "jax"], problem)
    row = field.train_long(2000, workloads.TOY_EFFORT)
    assert row["cost"] < 0.1
    assert row["times"]["jax"]["gap"] < 1e-3
    assert len(field.contestants["jax"].costs) == 4000


def record_of(held, **speedups):
    """Each part's speed-ups, one for each run. gpubp takes a second."""
    record, about = Record(None), describe(Workload((2, 2), 1, 1))
    about |= {"target": 2, "flop": 1, "ceiling": 1, "density": [1], "date": "2027-01-01"}
    rows = [
        {"run": run, "part": part, "workload": part, "seed": run}
        | runs.condensed(about | standings({"gpubp": Timing.of([1.0]), "jax": Timing.of([speedup])}))
        for part, own in speedups.items()
        for run, speedup in enumerate(own, 1)
    ]
    record.update(machine=machine.describe(), held=held, rows=rows)
    return record


def test_a_target_is_judged_by_the_median_on_each_instruction_set():
    avx2 = record_of(True, tiny=[3.0, 1.9, 1.0], wide=[2.0, 3.0], shapes=[0.5, 4.0, 32.0])
    blocks = cpu_blocks({"AVX2": avx2, "AVX-512": record_of(False, tiny=[1.0, 2.1, 2.2], wide=[3.0] * 3)})
    tiny, wide = blocks["training"].splitlines()[2:]
    assert tiny == (
        "| tiny | 1 s | 1.9 s (JAX) | 1.90x (1.00x to 3.00x) | 1 s | 2.1 s (JAX) | 2.10x (1.00x to 2.20x) | 2x "
        "| **no** on AVX2 |"
    )
    assert "2.50x (2.00x to 3.00x, only 2 runs)" in wide
    assert wide.endswith("| yes, provisionally |")
    mean, worst = blocks["calls"].splitlines()[2:]
    assert "4.00x (3 shapes, 3 seeds)" in mean
    assert "0.50x" in worst
    assert "**no**" in worst
    assert "not timed" not in blocks["machine"]


def test_a_machine_without_avx512_says_that_it_was_not_timed_again():
    records = {"AVX2": record_of(False, tiny=[2.0]), "AVX-512": record_of(False, tiny=[2.0])}
    assert "AVX-512 was not timed again" in cpu_blocks(records)["machine"]


@pytest.mark.parametrize(("hidden", "best", "shown"), [(True, "jax", "2 s"), (False, "jax eigen", "3 s; 2 s not held")])
def test_a_form_that_escapes_the_hold_is_shown_and_does_not_count(monkeypatch, hidden, best, shown):
    monkeypatch.setattr(isa, "held", lambda: True)
    monkeypatch.setattr(isa, "hide_avx512", lambda: hidden)
    timings = {"gpubp": Timing.of([1.0]), "jax": Timing.of([2.0]), "jax eigen": Timing.of([3.0])}
    row = runs.condensed(standings(timings))
    assert row["best_peer"] == best
    assert cells.library_time(runs.Series([row]), "jax") == shown
    assert standings(timings | {"onnxruntime": Timing.of([1.5])})["speedup"] == 1.5


def test_a_held_process_and_its_numpy_see_only_avx2(tmp_path):
    if isa.current() != "avx512":
        pytest.skip("needs AVX-512")
    (script := tmp_path / "held.py").write_text(
        f"import argparse, sys; sys.path.insert(0, {str(ROOT)!r})\n"
        "from bench import isa\n"
        "isa.enter('avx2', argparse.ArgumentParser())\n"
        "from numpy._core._multiarray_umath import __cpu_features__ as has\n"
        "print(isa.current(), has['X86_V4'], isa.hide_avx512() and has['AVX512F'])\n"
    )
    assert run_python(script).stdout.split() == ["avx2", "False", "False"]


def test_table_scores_are_recorded(tmp_path):
    tables.main(["--only", "iris", "--seeds", "1", "--out", str(tmp_path / "tables.json")])
    assert "| iris | 150 | accuracy | 0.9" in feature_blocks(tmp_path)["tables"]


def test_the_docs_hold_what_the_records_say(tmp_path):
    pages = [Path(shutil.copy(page, tmp_path)) for page in report.PAGES]
    assert report.main([*map(str, pages), "--chart", str(tmp_path / "chart.png")]) == 0
    assert [page.read_text("utf-8") for page in pages] == [page.read_text("utf-8") for page in report.PAGES]


@pytest.mark.parametrize("method", ["predict", "evaluate", "gradients"])
def test_peers_give_the_same_answers_whole_and_in_chunks(method):
    for library in ("jax", "torch", "onnxruntime"):
        pytest.importorskip(library)
    names = ["gpubp", "jax", "jax transposed", "torch eager", "onnxruntime"]
    row = Field(names, Problem.of(Workload((5, 7, 3), 4000, 1))).call(method, workloads.TOY_EFFORT)
    assert not row["failures"]
    assert len(row["times"]) == (9 if method == "predict" else 7)
    assert all(figures["gap"] < 1e-4 for figures in row["times"].values())


def test_a_wrong_answer_and_a_failing_peer_are_recorded(tmp_path, monkeypatch):
    predict = Gpubp.predict
    monkeypatch.setattr(Gpubp, "predict", lambda self, x: predict(self, x) * np.nan)
    monkeypatch.setitem(peers._CONTESTANTS, "jax", ("missing", "Jax", {}))
    assert run(tmp_path / "cpu.json", "latency", rivals=["sklearn"]) == 1
    assert "sklearn" in json.loads((tmp_path / "cpu.json").read_text())["rows"][0]["disagree"]
    row = Field(["gpubp", "jax"], Problem.of(Workload((5, 3), 4, 2))).train(workloads.TOY_EFFORT)
    assert list(row["times"]) == ["gpubp"]
    assert row["failures"]["jax"].startswith("ModuleNotFoundError")


@pytest.mark.parametrize(("eager", "best", "speedup"), [(5.0, "torch compiled", 3.0), (6.0, "jax", 4.0)])
def test_torch_is_compiled_only_where_it_comes_close(eager, best, speedup):
    seconds = {"gpubp": 1.0, "jax": 4.0, "torch eager": eager, "torch compiled": 3.0}

    def race(names):
        return standings({name: Timing.of([seconds[name]]) for name in names}) | {"disagree": [], "failures": {}}

    row = sparing_compilation(list(seconds), race)
    assert (row["best_peer"], row["speedup"]) == (best, speedup)
    assert "torch eager" in row["times"]


def test_random_shapes_span_the_stated_ranges():
    drawn = [training.random_workload(np.random.default_rng(seed)) for seed in range(500)]
    widths = [width for workload in drawn for width in workload.layers]
    assert {len(workload.layers) - 1 for workload in drawn} == set(range(1, 11))
    assert min(widths) == 3
    assert 1400 < max(widths) <= 1500
    assert min(workload.batch for workload in drawn) == min(workload.steps for workload in drawn) == 1
