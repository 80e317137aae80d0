"""The CPU benchmark at toy size, from its command line to its report. No result depends on a time."""

import json

import numpy as np
import pytest

from bench import cpu, peers, report, workloads
from bench.parts import training
from bench.peers.ours import Gpubp
from bench.race import Field, sparing_compilation, standings
from bench.record import Record
from bench.workloads import Problem
from gpubp.benchmark import timing
from gpubp.benchmark.timing import Timing
from gpubp.benchmark.workload import Workload


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(training, "cpu_flops", lambda precision: 1e9)
    monkeypatch.setattr(timing, "settle", lambda: None)


def run(path, *parts, rivals=("sklearn",)):
    return cpu.main([*parts, "--toy", "--seed", "4", "--shapes", "1", "--out", str(path), "--peers", *rivals])


def test_the_parts_fill_a_page_and_a_chart(tmp_path):
    results, page, chart = (tmp_path / name for name in ("cpu.json", "page.md", "chart.png"))
    parts = ["tiny", "float64", "shapes", "latency", "bulk", "online", "scaling", "sparse"]
    assert run(results, *parts) == 0
    assert run(results, "tiny") == 0  # replaces its own row, and keeps the others
    assert [row["part"] for row in Record(results).rows] == [*parts[:4], "bulk", "bulk", *parts[4:]]

    page.write_text("Before\n<!-- bench: training -->\nstale\n<!-- /bench -->\nAfter\n")
    assert report.main([str(page), "--results", str(results), "--chart", str(chart)]) == 0
    text = page.read_text(encoding="utf-8")
    assert text.startswith("Before\n<!-- bench: training -->\n\n| Workload |")
    assert text.endswith("\n<!-- /bench -->\nAfter\n")
    assert "| tiny |" in text
    assert "stale" not in text
    assert chart.stat().st_size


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
