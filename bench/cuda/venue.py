"""Where a child process works: on the GPU, or in a rehearsal on the emulator."""

import os
import signal
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from bench import ROOT, peers, workloads
from gpubp import devices
from gpubp.benchmark.timing import Effort
from gpubp.benchmark.workload import Workload

CRASHED = "its process crashed or hung"


@dataclass(frozen=True)
class Venue:
    """A rehearsal has toy sizes, with gpubp on the emulator and the peers on the CPU."""

    rehearsal: bool
    rivals: list[str]
    out: Path  # the record
    scratch: Path  # a folder that the processes of one run share
    seed: int = 0  # of the random shapes

    def device(self, contestant: str) -> str:
        return "cpu" if self.rehearsal and peers.library(contestant) != "gpubp" else "cuda"

    def sized(self, workload: Workload) -> Workload:
        return workloads.toy(workload) if self.rehearsal else workload

    def effort(self, full: Effort) -> Effort:
        return workloads.TOY_EFFORT if self.rehearsal else full


def emulator() -> Any:
    """A context in which "cuda" means the tests' emulator."""
    sys.path.append(str(ROOT / "tests"))
    return import_module("emulator").installed()


def die_if_spoiled() -> None:
    """After a fault in a kernel, every CUDA call of the process fails. Only a new process can carry on."""
    try:
        devices.gpu("cuda").xp.cuda.runtime.deviceSynchronize()
    except RuntimeError as error:
        print(f"this process has lost the GPU: {error}", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
