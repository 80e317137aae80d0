"""How this process was started: as one of several MPI ranks, perhaps, or into a pipe. MPI is imported only if so."""

import os
import sys
from typing import Any, TextIO

from gpubp.extras import require

_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")  # Open MPI, MPICH and its kin, Slurm


def communicator() -> Any:
    """All the ranks, or None for a process on its own."""
    launched = next((int(os.environ[name]) for name in _SIZES if name in os.environ), 1)
    if launched == 1:
        return None
    world = require("mpi4py.MPI", f"training on {launched} ranks").COMM_WORLD
    if world.size != launched:
        raise ValueError(
            f"{launched} ranks were started, but MPI sees {world.size}: launch with the mpiexec of the MPI that mpi4py "
            "uses, or with srun --mpi=pmix or pmi2"
        )
    return world


def is_follower() -> bool:
    """Whether this is another rank than 0, which speaks for all."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and bool(mpi.COMM_WORLD.rank)


def say(stream: TextIO, line: str) -> None:
    """A reader that leaves early, as in `gpubp train | head`, does not end the work."""
    try:
        print(line, file=stream, flush=True)
    except BrokenPipeError:
        discard(stream)


def discard(stream: TextIO) -> None:
    """Drop whatever is still written to a stream that has failed, which Python flushes once more as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
