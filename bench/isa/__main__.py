"""Check who uses AVX-512: sample each contestant with `perf`, and read the instructions at which it was caught."""

import argparse
import ctypes
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial

from bench import isa, peers
from bench.peers.contestant import UnsupportedError
from bench.workloads import Problem, row_orders
from gpubp.benchmark.workload import Workload
from gpubp_kernels.cpu import peak

_EVEX = b"\x62"  # the first byte of every AVX-512 vector instruction, and of no other in 64-bit code
_RECORD = ("perf", "record", "-qNB", "--no-bpf-event", "--synth=no", "-e", "cpu-clock:u")


def sample(call: Callable[[], object]) -> tuple[int, int]:
    """The samples that were at an AVX-512 instruction, and all of them. Code compiled at run time is read too."""
    call()
    with tempfile.TemporaryDirectory() as folder:
        data = f"{folder}/perf.data"
        perf = subprocess.Popen([*_RECORD, "-o", data, "-p", str(os.getpid()), "--", "sleep", "0.5"])
        while perf.poll() is None:
            call()
        addresses = subprocess.check_output(["perf", "script", "-i", data, "-F", "ip"], text=True).split()
    return sum(ctypes.string_at(int(address, 16), 1) == _EVEX for address in addresses), len(addresses)


def main() -> int:
    """The status is 1 if a contestant that counts as held to AVX2 is not."""
    parser = argparse.ArgumentParser("python -m bench.isa", description=__doc__)
    isa.add_option(parser)
    isa.enter(parser.parse_args().isa, parser)
    problem = Problem.of(Workload((784, 256, 128, 10), 128, 16))
    calls: dict[tuple[str, str], Callable[[], object]] = {("the limit", "FMAs"): partial(peak.flops, "float32")}
    for name in ("gpubp", *peers.PREDICTING):
        calls[name, "predict"] = partial(peers.make(name, problem).predict, problem.x)
        trainer = peers.make(name, problem)
        trainer.prepare(row_orders(problem.workload, 1))
        calls[name, "train"] = partial(trainer.train, 1)
    leaks = False
    for (name, method), call in calls.items():
        try:
            wide, total = sample(call)
        except UnsupportedError:
            continue
        print(f"{name + ', ' + method:<30}{wide:6} of {total:5} samples in AVX-512" + "; not held" * isa.escapes(name))
        leaks |= isa.held() and not isa.escapes(name) and (wide > 0 or not total)
    return int(leaks)


if __name__ == "__main__":
    sys.exit(main())
