"""`gpubp bench`. Nothing here depends on how long a step really takes."""

import json
import math
import time
from dataclasses import replace

import numpy as np
import pytest

from gpubp.benchmark import chart, entrants, fusion, hardware, load, printing, survey, timing
from gpubp.benchmark.entrants import Entrant, Skipped
from gpubp.benchmark.timing import Timing
from gpubp.benchmark.workload import Workload
from gpubp.cli import main
from gpubp_kernels.array_engine import ArrayEngine

CPU, GPU = Entrant("cpu", "fused", "float32"), Entrant("cuda:0", "fused", "bf16")
SMALL = ["--layers", "9,12,12,3", "--batch-size", "8", "--device", "cpu"]


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(hardware, "ceiling", lambda device, precision: 1e9)
    monkeypatch.setattr(timing, "settle", lambda: None)
    monkeypatch.setattr(load, "free_share", lambda: 1.0)
    monkeypatch.setattr(timing, "_STEADY_SPREAD", math.inf)
    for module in (survey, fusion):
        monkeypatch.setattr(module, "BRIEF", timing.Effort(turns=2, most_units=1))


def bench(capsys, *arguments, status=0):
    assert main(["bench", *map(str, arguments)]) == status
    return capsys.readouterr()


def test_json_has_every_engine_and_precision_once(capsys):
    results = json.loads(bench(capsys, *SMALL, "--json").out)["results"]
    assert [(r["engine"], r["precision"]) for r in results] == [
        ("fused", "float32"),
        ("fused", "float64"),
        ("array", "float32"),
    ]
    for result in results:
        step = result["step_seconds"]
        assert step["low"] <= step["median"] <= step["high"]
        assert result["rows_per_second"] == pytest.approx(8 / step["median"])
        assert result["gflops"] == pytest.approx(2 * 8 * (2 * 108 + 3 * 144 + 3 * 36) / step["median"] / 1e9)
        assert result["share_of_ceiling"] == pytest.approx(result["gflops"])
        assert result["peak_bytes"] > 3 * 4 * (108 + 144 + 36)  # the weights and Adam's two moments
        assert result["gap"] < 1e-5


def test_with_no_gpu_it_says_why_and_times_the_cpu(capsys, monkeypatch):
    monkeypatch.setattr(hardware, "gpus", lambda: ([], "no driver"))
    out = bench(capsys, "--layers", "5,4,1", "--batch-size", "4", "--precision", "bf16").out
    assert "only the CPU is timed: no driver" in out
    assert "5-4-1, batch 4" in out
    assert "cpu fused float32" in out


def test_kernels_of_one_shape_are_timed_once(capsys, tmp_path):
    arguments = ["--layers", "9,12,12,12,3", "--kernels", "--precision", "float32", "--plot", tmp_path / "k.svg"]
    results = json.loads(bench(capsys, *SMALL, *arguments, "--json").out)["results"]
    kernels = [("delta", 1), ("delta", 3), ("gradient", 1), ("gradient", 2), ("gradient", 4)]
    assert [(r["kernel"], r["layer"]) for r in results] == kernels
    for result in results:
        assert result["speedup"] == result["unfused_seconds"]["median"] / result["fused_seconds"]["median"]
    assert "<svg" in (tmp_path / "k.svg").read_text("utf-8")


@pytest.mark.parametrize("mode", [[], ["--kernels"]])
def test_an_engine_that_does_not_learn_is_a_failure(capsys, monkeypatch, mode):
    monkeypatch.setattr(ArrayEngine, "_update", lambda *arguments: True)
    out, err = bench(capsys, *SMALL, "--precision", "float32", *mode, status=1)
    assert "WRONG" in out
    assert "differ" in err


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--layers", "7"], 2, "layers must give"),
        (["--layers", "7,x"], 2, "not a whole number"),
        (["--layers", "7,1", "--cost", "log_likelihood"], 2, "softmax"),
        (["--plot", "chart.txt"], 1, "must end in"),
        (["--layers", "90000,90000,10", "--device", "cpu"], 1, "more than --seconds leaves"),
        (["--layers", "2,2", "--batch-size", "9999999999", "--device", "cpu"], 1, "more than --seconds leaves"),
    ],
)
def test_refusals(capsys, arguments, status, message):
    assert message in bench(capsys, *arguments, status=status).err


def timed(workload, field):
    return [survey.Result(entrant, workload, Timing.of([1.0]), 1, None, 0.0) for entrant in field]


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return now


@pytest.mark.parametrize(("seconds", "reached"), [([7.0] * 12, 5), ([25.0] + [0.3] * 11, 12)])
def test_a_slow_machine_keeps_to_its_time_but_one_compilation_is_not_a_slow_machine(clock, seconds, reached):
    def measure(workload, admitted, deadline):
        clock[0] += seconds[workload.batch - 1]
        return timed(workload, admitted)

    outcomes = list(entrants.within(40, [Workload((2, 2), batch, 1) for batch in range(1, 13)], [CPU], measure))
    assert [len(outcome.results) for outcome in outcomes] == [1] * reached + [0] * (12 - reached)
    assert sum(len(outcome.skipped) for outcome in outcomes) == 12 - reached
    assert clock[0] <= 40


def test_entrants_that_a_compilation_left_no_time_for_are_listed(clock):
    def measure(workload, admitted, deadline):
        clock[0] += 50
        return timed(workload, entrants.in_time(admitted, deadline))

    ((results, skipped, _),) = entrants.within(40, [Workload((2, 2), 1, 1)], [CPU, GPU], measure)
    assert [result.entrant for result in results] == [CPU]
    assert [(line.entrant, line.reason) for line in skipped] == [(GPU, "the time of --seconds ran out")]


def test_slow_steps_shorten_the_epoch(monkeypatch):
    monkeypatch.setattr(survey, "stopwatch", lambda run: run(1) or 0.024)  # for three steps
    (result,) = survey.measure(Workload((2, 2), 1, 1), [CPU], math.inf)
    assert result.workload.steps == 12


@pytest.mark.parametrize(("shares", "busy"), [([0.5, 0.6, 0.5], True), ([0.5, 0.98], False)])
def test_a_passing_task_is_not_a_busy_machine(monkeypatch, shares, busy):
    monkeypatch.setattr(load, "free_share", iter(shares).__next__)
    assert load.busy() == busy


@pytest.mark.parametrize("idle_probes", [0, 3])  # busy throughout, or only once the timing has begun
def test_a_busy_machine_is_named_and_gets_no_share_of_a_ceiling(capsys, monkeypatch, tmp_path, idle_probes):
    monkeypatch.setattr(load, "free_share", iter([1.0] * idle_probes + [0.5] * 20).__next__)
    out, err = bench(capsys, *SMALL, "--precision", "float32", "--json", "--plot", tmp_path / "chart.svg")
    summary = json.loads(out)
    assert summary["busy"]
    assert (summary["ceilings"] is None) == ("Measured ceilings" not in err) == (not idle_probes)
    assert [(result["busy"], result["share_of_ceiling"]) for result in summary["results"]] == [(True, None)] * 2
    assert "The machine is busy" in err
    assert err.count("%") == err.count("±") == 2
    assert "The machine was busy" in (tmp_path / "chart.svg").read_text("utf-8")


@pytest.mark.parametrize("mode", [[], ["--kernels"], ["--batch-size", "4,8"]])
def test_unsteady_turns_give_no_figure(capsys, monkeypatch, tmp_path, mode):
    monkeypatch.setattr(timing, "_STEADY_SPREAD", 0.25)
    monkeypatch.setattr(Timing, "of", lambda turns, first: Timing(1.0, 0.9, 6.1, 0.0, 5))
    out = bench(capsys, *SMALL, "--precision", "float32", *mode, "--plot", tmp_path / "chart.svg").out
    assert "too unsteady" in out
    assert "%" not in out
    assert "no figure" in (tmp_path / "chart.svg").read_text("utf-8")


def test_running_out_of_memory_leaves_out_that_workload_alone():
    def measure(workload, admitted, deadline):
        if workload.batch == 2:
            raise MemoryError
        return timed(workload, admitted)

    workloads = [Workload((2, 2), batch, 1) for batch in (3, 1, 2)]
    outcomes = [
        ([result.workload.batch for result in done], [s.reason for s in skipped])
        for done, skipped, _ in entrants.within(math.inf, workloads, [CPU], measure)
    ]
    assert outcomes == [([1], []), ([], ["memory ran out"]), ([3], [])]


def results_with(gains, widths=(8, 16, 32, 64)):
    """The CPU takes a second, and the GPU is so many times as fast."""
    return [
        survey.Result(entrant, Workload((width, width, width, 10), 32, 1), Timing.of([seconds]), 1, None, 0.0)
        for width, gain in zip(widths, gains, strict=True)
        for entrant, seconds in ((CPU, 1), (GPU, 1 / gain))
    ]


@pytest.mark.parametrize(
    ("gains", "width", "sentence"),
    [
        ((2, 0.5, 2, 4), 32, "beats the CPU from 32-32-32-10, batch 32"),
        ((2, 2, 4, 8), 8, "at every size that both ran: 2.0x to 8.0x"),
        ((0.5, 2, 2, 0.5), None, "does not beat the CPU"),
    ],
)
def test_the_gpu_wins_from_the_size_after_its_last_loss(gains, width, sentence):
    (verdict,) = survey.verdicts(results_with(gains)[::-1])
    assert (verdict.wins_from and verdict.wins_from.layers[0]) == width
    assert sentence in printing.verdict_line(verdict)
    assert printing.as_json(verdict)["most_speedup"] == max(gains)


def test_charts_plot_rows_per_second(tmp_path):
    by_width = results_with((1, 2, 4, 8))
    assert chart.of_steps(by_width).axes[0].lines[1].get_xydata().tolist() == [[8, 32], [16, 64], [32, 128], [64, 256]]
    by_batch = [replace(by_width[0], workload=replace(by_width[0].workload, batch=batch)) for batch in (4, 8)]
    assert chart.of_steps(by_batch).axes[0].lines[0].get_xydata().tolist() == [[4, 4], [8, 8]]
    bars = chart.of_steps(by_width[2:4])
    assert [bar.get_width() for bar in bars.axes[0].patches] == [32, 64]
    chart.save(bars, "title", tmp_path / "bars.png")
    assert (tmp_path / "bars.png").read_bytes().startswith(b"\x89PNG")


def test_a_chart_marks_what_was_not_run_and_explains_its_words():
    figure = chart.of_steps(results_with((1, 2, 4, 8)), [Skipped(CPU, Workload((99, 99, 99, 10), 64, 1), "no time")])
    crosses = [[list(line.get_xdata()) for line in axes.lines if line.get_marker() == "x"] for axes in figure.axes]
    assert crosses == [[], [[99]]]
    notes = figure.legends[0].get_title().get_text()
    assert all(word in notes for word in ("fused: ", "array: ", "no figure: "))


def test_a_gpu_is_timed_in_each_precision_and_set_against_the_cpu(capsys, cuda):
    summary = json.loads(bench(capsys, *SMALL, "--device", "cuda", "--precision", "float32", "bf16", "--json").out)
    on_gpu = [result for result in summary["results"] if result["device"] == "cuda:0"]
    assert [result["engine"] for result in on_gpu] == ["fused"] * len(summary["verdicts"]) + ["array"]
    assert list(summary["machine"]["gpus"]) == ["cuda:0"]
    for result in on_gpu:
        assert result["transfer_seconds"] > 0
        assert result["peak_bytes"] > 3 * 4 * (108 + 144 + 36)


def test_a_gpus_kernels_are_timed(capsys, cuda):
    out = bench(capsys, *SMALL, "--device", "cuda", "--precision", "float32", "--kernels").out
    assert out.count("cuda:0 fused float32") == 5


def test_a_gpus_peak_counts_only_what_the_call_held_at_once(cuda):
    def call():
        for size in (2048, 1024):
            hardware.to_device(np.zeros(size, np.uint8), "cuda:0")

    held = hardware.to_device(np.zeros(4096, np.uint8), "cuda:0")
    assert hardware.peak_memory(call, "cuda:0") == held.nbytes / 2


@pytest.mark.parametrize("precision", ["float32", "float64", "tf32", "bf16"])
def test_a_gpus_ceiling_is_a_matmuls_arithmetic_over_its_time(machine, monkeypatch, precision):
    def race(runs, effort):
        runs["ceiling"](2)
        return {"ceiling": Timing.of([0.5])}

    monkeypatch.setattr(hardware, "race", race)
    assert hardware.gpu_flops("cuda:0", precision, 32) == 4 * 32**3
