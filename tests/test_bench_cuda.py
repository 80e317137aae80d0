"""The command for a machine with a GPU, rehearsed without one."""

import sys

import pytest

from bench import cuda
from bench.record import Record


def test_a_rehearsal_runs_every_stage_and_leaves_the_record_alone(machine, tmp_path, capsys):
    for library in ("jax", "torch"):
        pytest.importorskip(library)
    before = cuda.RECORD.exists() and cuda.RECORD.read_bytes()
    rivals = ["jax", "jax graph", "torch eager", "torch graph"]  # torch.compile would take half a minute
    arguments = ["tests", "memcheck", "ceilings", "narrow", "--rehearse", "--out", str(tmp_path / "out.json")]
    assert cuda.main([*arguments, "--commit", "abc", "--peers", *rivals]) == 0

    results = Record(tmp_path / "out.json").contents
    statuses = {part: outcome["status"] for part, outcome in results["parts"].items()}
    assert statuses == {"tests": "passed", "memcheck": "not available", "ceilings": "passed", "narrow": "passed"}
    assert (results["card"], results["commit"]) == (machine.cards[0].name, "abc")
    assert set(results["ceilings"]) == {"copy", "float32", "tf32", "bf16"}
    (row,) = results["rows"]
    assert (row["workload"], row["precision"], row["unfinished"]) == ("narrow", "bf16", [])
    assert set(row["times"]) == {"gpubp", "gpubp array", "gpubp cpu", *rivals}
    medians = {name: figures["median"] for name, figures in row["times"].items()}
    assert row["speedup"] == pytest.approx(medians[row["best_peer"]] / medians["gpubp"], rel=1e-3)
    assert "| Time for a step | narrow, bf16 |" in capsys.readouterr().out
    assert before == (cuda.RECORD.exists() and cuda.RECORD.read_bytes())


def test_a_rehearsal_may_not_be_pointed_at_the_record(capsys):
    with pytest.raises(SystemExit):
        cuda.main(["--rehearse", "--out", str(cuda.RECORD)])
    assert "may not write the record" in capsys.readouterr().err


def test_a_part_that_fails_or_hangs_does_not_stop_the_others():
    programs = {"fails": "print('why'); exit(3)", "passes": "print('done')"}
    commands = {name: [sys.executable, "-c", program] for name, program in programs.items()}
    assert cuda.execute(commands, 60) == {"fails": ("failed", "why\n"), "passes": ("passed", "done\n")}
    assert cuda.execute({"hangs": [sys.executable, "-c", "import time; time.sleep(600)"]}, 0) == {
        "hangs": ("ran out of time", "")
    }
