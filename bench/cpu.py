"""Race gpubp against PyTorch, JAX and scikit-learn on this machine's CPU."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace

from bench import peers, workloads
from bench.peers.ours import Gpubp
from bench.race import Field, summary
from gpubp.benchmark import ceilings, machine
from gpubp.benchmark.timing import Effort

PEERS = ("jax", "jax transposed", "jax eigen", "torch eager", "torch compiled", "sklearn")
_FULL = Effort(turns=7, turn_seconds=0.8, most_units=4)
_QUICK = Effort(turns=5, turn_seconds=0.3, most_units=4, patience=0.8, least_turns=2)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m bench.cpu", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(workloads.CPU)}; all by default")
    parser.add_argument("--peers", nargs="*", help=f"libraries or contestants among {', '.join(PEERS)}")
    parser.add_argument("--quick", action="store_true", help="a few seconds against JAX, for tuning")
    parser.add_argument("--precision", choices=["float32", "float64"], default="float32")
    options = parser.parse_args(arguments)
    wanted = options.peers if options.peers is not None else ["jax"] if options.quick else PEERS
    names = ["gpubp", *(name for name in PEERS if name in wanted or peers.library(name) in wanted)]
    print(machine.describe())
    agreed, ceiling = True, 0.0
    for name in options.workloads or workloads.CPU:
        named = workloads.CPU[name]
        named = named._replace(workload=replace(named.workload, precision=options.precision))
        ceiling = ceiling or max(ceilings.cpu_flops(named.workload.dtype).values())
        field = Field(names, workloads.named_problem(named, reuse=options.quick))
        row = field.train(_QUICK if options.quick else _FULL)
        ours = field.contestants["gpubp"]
        assert isinstance(ours, Gpubp)
        traced = ours.net.gradients(field.problem.x[:512], field.problem.y[:512], per_row=True)
        density = [float((a != 0).mean()) for a in (traced.activations or [])[:-1]]
        print(summary(row | {"workload": name, "target": named.target, "ceiling": ceiling, "density": density}))
        agreed &= not row["disagree"] and not row["failures"]
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
