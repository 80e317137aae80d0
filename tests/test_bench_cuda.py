"""The command for a machine with a GPU, rehearsed without one."""

import json
import os
import sys
import time
import warnings
from dataclasses import replace
from importlib import metadata
from itertools import pairwise

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from processes import ROOT, run_python
from systems import WINDOWS

import gpubp
from bench import workloads
from bench.cuda import child, grid, plans, races, runs, shapes
from bench.cuda.command import main
from bench.cuda.jobs import LATE, PASSED, Job, Outcome, execute
from bench.cuda.results import RECORD
from bench.cuda.summary import summary
from bench.cuda.thresholds import verdict
from bench.cuda.venue import Venue
from bench.peers.ours import Gpubp
from bench.record import Record
from gpubp.benchmark.timing import Timing
from gpubp_kernels.cuda.work import Limits

# All that the command may count on, with what these require.
ON_A_BARE_MACHINE = [
    "numpy", "scipy", "numba", "scikit-learn", "pandas", "safetensors", "matplotlib", "tqdm", "pytest", "cupy-cuda13x",
    "torch", "jax",
]  # fmt: skip


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.json"


@pytest.fixture
def venue(machine, out, tmp_path):
    return Venue(True, [], out, tmp_path)


def rehearse(out, *arguments):
    return main([*arguments, "--rehearse", "--out", str(out), "--commit", "abc"])


def modules_that_a_bare_machine_lacks():
    present, waiting = {"gpubp"}, list(ON_A_BARE_MACHINE)
    installed = {canonicalize_name(each.name): each for each in metadata.distributions()}
    while waiting:
        if (name := canonicalize_name(waiting.pop())) in installed and name not in present:
            present.add(name)
            needs = map(Requirement, installed[name].requires or [])
            waiting += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    owners = metadata.packages_distributions().items()
    return [module for module, names in owners if not present & set(map(canonicalize_name, names))]


def test_a_bare_machine_loses_no_file_of_gpu_tests(machine, out, tmp_path, monkeypatch):
    """The modules are blocked through the caller's PYTHONPATH, which must therefore reach the tests."""
    blocked = modules_that_a_bare_machine_lacks()
    assert {"duckdb", "charset_normalizer", "xdist"} <= set(blocked)
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({blocked}))")
    monkeypatch.setattr(runs, "_MOST_PROCESSES", 1)
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        patch.setenv("PYTEST_ADDOPTS", "-k test_a_gpu_trains_the_model_of_the_cpu")
        assert rehearse(out, "tests") == 0
    found = Record(out).contents["parts"]["tests"]
    assert (found["passed"], *found["skipped"].values()) == (1, 1)  # from NumPy files, and from a CSV file
    lost = run_python("-m", "pytest", "-m", "gpu", "--collect-only", "-q", *found["skipped_files"], cwd=ROOT)
    assert lost.returncode == pytest.ExitCode.NO_TESTS_COLLECTED, (found["skipped_files"], lost.stdout)


TROUBLE = """
import os, warnings, gpubp, pytest
pytestmark = pytest.mark.gpu
def test_fails(): assert 1 == 2
def test_crashes(): os.kill(os.getpid(), 9)
def test_falls_back(): warnings.warn("slower", gpubp.FallbackWarning)
def test_needs_a_package(): import a_package_that_is_absent
def test_needs_a_module_of_ours(): import gpubp.absent
def test_runs_after_the_crash(): assert gpubp.Network([2, 2]).device == "cuda:0"
"""


def test_every_test_that_goes_wrong_is_named(machine, out, tmp_path, monkeypatch, capsys):
    (tmp_path / "test_trouble.py").write_text(TROUBLE)
    (tmp_path / "test_broken.py").write_text("1 / 0")
    monkeypatch.setenv("PYTEST_ADDOPTS", f"--rootdir {tmp_path} {tmp_path}")
    monkeypatch.setattr(runs, "_MOST_PROCESSES", 1)
    assert rehearse(out, "tests") == 1
    found = Record(out).contents["parts"]["tests"]
    assert {test.split(":")[-1]: why.split(":")[0] for test, why in found["failures"].items()} == {
        "test_broken.py": "ZeroDivisionError",
        "test_fails": "assert 1 == 2",
        "test_falls_back": "gpubp_kernels.backend.FallbackWarning",
        "test_needs_a_module_of_ours": "ModuleNotFoundError",
    }
    assert found["unfinished"] == ["test_trouble.py::test_crashes"]
    assert (found["passed"], found["not_reached"], found["skipped"]) == (1, 0, {"needs a_package_that_is_absent": 1})
    assert "  test_trouble.py::test_fails failed: assert 1 == 2\n" in capsys.readouterr().out


@pytest.mark.skipif(WINDOWS, reason="Windows has no POSIX process groups, by which a job is ended")
def test_a_job_that_fails_or_hangs_keeps_its_output_and_stops_no_other(capsys):
    scripts = {"hangs": "echo so far; sleep 600", "fails": "echo why; exit 3", "passes": "printf done"}
    outcomes = execute({name: Job(["sh", "-c", script]) for name, script in scripts.items()}, 2, at_once=2)
    assert outcomes == {"hangs": (LATE, ["so far"]), "fails": ("failed", ["why"]), "passes": (PASSED, ["done"])}
    assert "[hangs] so far\n" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore")
def test_a_fall_back_is_an_error_in_every_child(machine, out, monkeypatch):
    monkeypatch.setattr(child, "check", lambda venue: warnings.warn("slower", gpubp.FallbackWarning, stacklevel=1))
    with pytest.raises(gpubp.FallbackWarning):
        child.main(["child.check", "--out", str(out), "--scratch", str(out.parent)])


def test_a_rehearsal_runs_every_stage_and_leaves_the_record_alone(machine, out, capsys):
    for library in ("jax", "torch"):
        pytest.importorskip(library)
    before = RECORD.exists() and RECORD.read_bytes()
    rivals = ["jax", "jax graph", "torch eager", "torch graph"]  # torch.compile would take minutes
    assert rehearse(out, "ceilings", "narrow", "--peers", *rivals) == 0

    results = Record(out).contents
    statuses = {part: (entry["status"], entry["commit"]) for part, entry in results["parts"].items()}
    assert statuses == {"ceilings": (PASSED, "abc"), "narrow": (PASSED, "abc")}
    assert results["card"] == machine.cards[0].name
    assert set(results["ceilings"]) == {"copy", "float32", "tf32", "bf16"}
    (row,) = results["rows"]
    assert (row["part"], row["precision"], row["plan"], row["unfinished"]) == ("narrow", "bf16", "small", [])
    assert set(row["times"]) == {"gpubp", "gpubp autotune", "gpubp array", "gpubp cpu", *rivals}
    medians = {name: figures["median"] for name, figures in row["times"].items()}
    assert row["speedup"] == pytest.approx(medians[row["best_peer"]] / medians["gpubp"], rel=1e-3)
    printed = capsys.readouterr().out
    assert "| Time for a step | narrow, bf16 |" in printed
    assert "[narrow] final took" in printed  # JAX was compiled ahead
    assert before == (RECORD.exists() and RECORD.read_bytes())


def test_a_peer_that_was_not_compiled_in_time_races_last(venue):
    venue.rivals.extend(["torch max-autotune graph", "torch graph", "jax"])
    races.compiled_mark(venue, "small", "jax").touch()
    stages = dict(races._Race(venue, "small").stages())
    assert list(stages) == ["memory", "heat", "final", "baselines", "gpubp autotune", "torch max-autotune graph"]
    assert stages["final"].args == (["jax"],)


def test_wide_has_its_share_although_everything_before_it_is_late(venue, monkeypatch):
    clock, granted = [0.0], {}

    def overrun(jobs, seconds, at_once=None):
        clock[0] += seconds
        granted.update(dict.fromkeys(jobs, seconds))
        return dict.fromkeys(jobs, Outcome(LATE, []))

    monkeypatch.setattr(runs, "execute", overrun)
    monkeypatch.setattr(runs.Run, "seconds_left", property(lambda run: run.deadline - clock[0]))
    assert rehearse(venue.out, "races", "--seconds", str(465 - time.time())) == 1
    assert clock[0] == pytest.approx(465, abs=5)
    assert granted["wide"] == max(granted[part] for part in runs.RUNS["races"][1]) > 60


def test_each_workload_is_in_one_run():
    raced = [part for _, parts in runs.RUNS.values() for part in parts if part in workloads.CUDA]
    assert sorted(raced) == sorted(workloads.CUDA)


def test_the_random_shapes_follow_their_seed_and_keep_the_default_settings(venue):
    names, default = shapes.names(replace(venue, rehearsal=False)), gpubp.Network([2, 2], device="cpu", engine="array")
    drawn, again, others = ([shapes.workload_of(seed, name) for name in names] for seed in (1, 1, 2))
    assert drawn == again
    assert len({each.layers for each in drawn + others}) == 40
    assert {(each.cost, each.precision) for each in drawn} == {(default.cost.name, default.precision)}


def test_the_shapes_carry_on_after_a_crash_and_leave_out_a_peer_that_is_not_compiled(venue, monkeypatch):
    pytest.importorskip("torch")
    venue.rivals.extend(["torch eager", "torch compiled graph"])
    monkeypatch.setattr(shapes, "_HUNG_SECONDS", 0)
    assert not shapes.measure(venue, "0")  # with no time
    with monkeypatch.context() as patch:
        patch.setattr(races, "train", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            shapes.measure(venue, "inf")
    assert not shapes.measure(venue, "inf")
    crashed, sound = (results := Record(venue.out)).rows
    assert (crashed["failures"], crashed["times"]) == ({"heat": "its process crashed or hung"}, {})
    assert (set(sound["times"]), sound["unfinished"]) == ({"gpubp", "torch eager"}, ["torch compiled"])
    assert (sound["failures"], sound["disagree"], sound["best_peer"]) == ({}, [], "torch eager")
    results.update(parts={"shapes": {"status": "failed"}}, rehearsal=True)
    printed = summary(results, ["shapes"])
    assert "1 of 2 random shapes, from seed 0" in printed
    assert f"shape 1, {crashed['layers']}, batch {crashed['batch']}: heat failed" in printed


def test_every_plan_is_timed_and_a_wrong_or_failing_one_is_named(venue, monkeypatch):
    train = Gpubp.train

    def faulty(self, epochs):
        train(self, epochs)
        if self.workload.batch == 40 and self.net.plan == "small":
            self.costs[0] *= 1.1
        if self.workload.batch == 40 and self.net.plan == "library":
            warnings.warn("slower", gpubp.FallbackWarning, stacklevel=1)

    monkeypatch.setattr(Gpubp, "train", faulty)
    monkeypatch.setattr(plans, "_HUNG_SECONDS", 0)
    assert not plans.measure(venue, "inf")
    sound, faulty = Record(venue.out).contents["grid"]["points"]
    assert set(sound["times"]) == {"narrow", "library", "small", "general"}
    assert (sound["default"], sound["disagree"], sound["failures"]) == ("small", [], {})
    assert (faulty["disagree"], faulty["failures"]) == (["small"], {"library": "FallbackWarning: slower"})


def test_the_grid_carries_on_without_the_plan_that_crashed(venue, monkeypatch):
    def crash(problem, plan, calls):
        raise SystemExit

    monkeypatch.setattr(plans, "_HUNG_SECONDS", 0)
    monkeypatch.setattr(grid, "toy_points", lambda limits, points=grid.toy_points: points(limits)[:1])
    with monkeypatch.context() as patch:
        patch.setattr(plans, "_on_plan", crash)
        with pytest.raises(SystemExit):
            plans.measure(venue, "inf")
    assert not plans.measure(venue, "inf")
    (point,) = Record(venue.out).contents["grid"]["points"]
    assert point["failures"] == {"narrow": "its process crashed or hung"}
    assert set(point["times"]) == {"library", "small", "general"}


def test_the_grid_begins_on_both_sides_of_every_change_of_plan():
    points = grid.points(Limits(90, 132, 232_448, 80 << 30))
    first = points[: sum(point.rank == grid.BESIDE_A_THRESHOLD for point in points)]
    ladders = sorted(points, key=lambda point: (point.workload.layers, point.workload.precision, point.workload.batch))
    changes = [
        (low, high)
        for low, high in pairwise(ladders)
        if high.workload.batch == 2 * low.workload.batch and low.default != high.default
    ]
    assert all(low in first and high in first for low, high in changes)
    assert {point.default for point in first} == {plan for point in points for plan in point.plans}
    assert {point.workload.precision for point in first} == {"float32", "float64", "tf32", "bf16"}


def timed(batch, default, disagree=(), **microseconds):
    times = {plan: Timing.of([us * 1e-6])._asdict() for plan, us in microseconds.items()}
    point = {"layers": "9-9", "precision": "bf16", "batch": batch, "parameters": 90, "default": default}
    return point | {"times": times, "disagree": list(disagree), "failures": {}}


def test_the_verdict_says_where_the_default_loses_and_which_plan_never_wins():
    points = [
        timed(32, "small", small=30, library=20, general=40),
        timed(8, "small", ["general"], small=10, library=20, general=1),
        timed(16, "small", small=20.2, library=20, general=40),
        timed(64, "library", small=60, library=20, general=40),
    ]
    text = verdict({"planned": 5, "points": points})
    assert "timed at 4 of 5 points" in text
    assert "| 9-9 | bf16 | small 8-32, library 64 | small 8-16, library 32-64 |" in text
    assert "loses at 1 of 4 points" in text
    assert "| 9-9 | bf16 | 32 | 2.9e+03 | small 30 us | library 20 us | 1.50x |" in text
    assert text.endswith("general at 0 of 3, library at 3 of 4, small at 1 of 4. **The general plan wins nowhere.**")


def saved(path, commit, parts, card="H100", rehearsal=False, **results):
    entries = {part: {"status": PASSED, "commit": commit} for part in parts}
    path.write_text(json.dumps({"card": card, "rehearsal": rehearsal, "rows": [], "parts": entries} | results))
    return str(path)


def raced(part, speedup):
    row = {"part": part, "workload": part, "precision": "bf16", "plan": "library", "target": 1, "speedup": speedup}
    return row | {"times": {}, "failures": {}, "unfinished": []}


def test_records_merge_part_by_part(out, tmp_path, capsys):
    saved(out, "old", ["memcheck", "small", "wide"], rows=[raced("small", 1.0), raced("wide", 2.0)])
    again = saved(
        tmp_path / "races.json", "new", ["ceilings", "small"], rows=[raced("small", 3.0)], ceilings={"bf16": 1}
    )
    on_grid = {"planned": 1, "points": [timed(8, "small", small=10)]}
    assert (
        main(["merge", again, saved(tmp_path / "plans.json", "new", ["plans"], grid=on_grid), "--out", str(out)]) == 0
    )
    merged = Record(out).contents
    assert {row["part"]: row["speedup"] for row in merged["rows"]} == {"small": 3.0, "wide": 2.0}
    assert (merged["ceilings"], merged["grid"]["planned"]) == ({"bf16": 1}, 1)
    assert [part for part, entry in merged["parts"].items() if entry["commit"] == "old"] == ["memcheck", "wide"]
    assert "H100, commit new and old" in capsys.readouterr().out


def test_a_run_adds_to_the_file_that_it_is_given(machine, out, monkeypatch):
    saved(out, "old", ["small", "memcheck"], machine.cards[0].name, True, rows=[raced("small", 1.0)])
    monkeypatch.setattr(runs, "execute", lambda jobs, seconds: dict.fromkeys(jobs, Outcome(PASSED, [])))
    assert rehearse(out, "memcheck") == 0
    results = Record(out)
    assert {part: entry["commit"] for part, entry in results.contents["parts"].items()} == {
        "small": "old",
        "memcheck": "abc",
    }
    assert results.rows == [raced("small", 1.0)]


@pytest.mark.parametrize(("other", "message"), [({"card": "A100"}, "card 'A100'"), ({"rehearsal": True}, "rehearsal")])
def test_records_of_different_cards_do_not_merge(out, tmp_path, capsys, other, message):
    saved(out, "abc", ["memcheck"])
    before = out.read_text()
    with pytest.raises(SystemExit):
        main(["merge", saved(tmp_path / "other.json", "abc", ["racecheck"], **other), "--out", str(out)])
    assert message in capsys.readouterr().err
    assert out.read_text() == before


def test_a_rehearsal_may_not_reach_the_record(out, tmp_path, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        main(["--rehearse", "--out", str(RECORD)])
    assert "may not write the record" in capsys.readouterr().err
    monkeypatch.setattr("bench.cuda.results.RECORD", out)
    with pytest.raises(SystemExit):
        main(["merge", saved(tmp_path / "toy.json", "abc", [], rehearsal=True), "--out", str(out)])
    assert "may not write the record" in capsys.readouterr().err
    assert not out.exists()
