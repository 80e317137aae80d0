"""Real MPI jobs on this machine. A launch takes seconds, so each runs many of the cases in ranks_job.py."""

import json

import pytest
import ranks_job
from processes import mpiexec, run_python

import gpubp


def launch(ranks, folder, name):
    return run_python(ranks_job.__file__, folder, name, launcher=mpiexec(ranks))


@pytest.mark.parametrize("ranks", [2, 3])
def test_every_case_on_every_rank(ranks, tmp_path):
    job = launch(ranks, tmp_path, "cases")
    assert job.returncode == 0, job.stderr
    for rank in range(ranks):
        failures = json.loads((tmp_path / f"{rank}.json").read_text())
        assert not failures, "\n".join(f"{name}, on rank {rank}:\n{trace}" for name, trace in failures.items())


def test_a_killed_job_resumes_with_another_number_of_ranks(tmp_path):
    assert launch(3, tmp_path, "killed").returncode != 0
    assert gpubp.load(tmp_path / "run", "cpu", engine="array").epochs == 3
    job = launch(2, tmp_path, "resumed")
    assert job.returncode == 0, job.stderr


def test_a_failure_within_a_step_ends_the_job(tmp_path):
    job = launch(2, tmp_path, "failed_within_a_step")
    assert job.returncode != 0
    assert "MemoryError: out of memory in a step" in job.stderr


def test_comm_must_be_a_communicator():
    with pytest.raises(TypeError, match=r"MPI\.COMM_WORLD"):
        ranks_job.small("array").fit(ranks_job.X, ranks_job.Y, comm=2)
