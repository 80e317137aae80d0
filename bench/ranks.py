"""Two single-thread ranks against one, and against PyTorch's DistributedDataParallel on gloo.

Run it as `mpiexec -n 2 python -m bench.ranks`. Rank 0 holds the stopwatch, and tells the others what to run.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mpi4py import MPI

import gpubp
from bench import named_rows, workloads
from bench.race import Row
from bench.record import RESULTS
from bench.workloads import Problem
from gpubp.benchmark import timing
from gpubp.benchmark.timing import Effort, duration
from gpubp.benchmark.workload import COST_TOLERANCE, cost_gap

TARGET = 1.6  # times one rank, for two
BATCH = 2048
ALONE, TOGETHER, PEER = "gpubp, one rank", "gpubp", "PyTorch DDP"

Epoch = Callable[[], float]  # trains one, on the rows in their own order, and returns its cost


def network(problem: Problem) -> gpubp.Network:
    net = gpubp.Network(problem.workload.layers, device="cpu", threads=1)
    net.set_parameters(problem.weights, problem.biases)
    return net


def with_gpubp(problem: Problem, comm: Any) -> Epoch:
    net = network(problem)
    return lambda: net.fit(problem.x, problem.y, 1, problem.workload.batch, shuffle=False, comm=comm).cost[0]


def with_torch(problem: Problem, comm: Any, meeting_place: str) -> Epoch:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.distributed.init_process_group("gloo", f"file://{meeting_place}", rank=comm.rank, world_size=comm.size)
    logits = gpubp.to_torch(network(problem))[:-1]
    model = torch.nn.parallel.DistributedDataParallel(logits, gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    batches = (torch.from_numpy(array).split(problem.workload.batch) for array in (problem.x, problem.y))
    shares = [[part.tensor_split(comm.size)[comm.rank] for part in batch] for batch in zip(*batches, strict=True)]

    def epoch() -> float:
        costs = []
        for x, y in shares:
            optimizer.zero_grad()
            cost = torch.nn.functional.cross_entropy(model(x), y)
            cost.backward()
            optimizer.step()
            costs.append(cost.item())
        return float(comm.allreduce(np.mean(costs)) / comm.size)

    return epoch


def follow(epochs: dict[str, Epoch], comm: Any) -> None:
    """Run what rank 0 names. Between orders this rank sleeps, where MPI's own wait would spin."""
    while True:
        while not comm.iprobe(0):
            time.sleep(0.001)
        if (name := comm.recv(source=0)) is None:
            return
        epochs[name]()


def lead(epochs: dict[str, Epoch], problem: Problem, turns: int, comm: Any) -> Row:
    costs: dict[str, list[float]] = {name: [] for name in epochs}

    def order(name: str | None) -> None:
        for rank in range(1, comm.size):
            comm.send(name, rank)

    def run(name: str) -> timing.Run:
        def one() -> None:
            if name != ALONE:
                order(name)
            costs[name].append(epochs[name]())

        return timing.repeated(one)

    timings = timing.race({name: run(name) for name in epochs}, Effort(turns, most_units=1, least_turns=turns))
    order(None)
    workload = problem.workload
    step = {name: t.per(workload.steps) for name, t in timings.items()}
    gains = {name: step[name].median / step[TOGETHER].median for name in (ALONE, PEER)}
    gap = max(cost_gap(costs[name], costs[ALONE]) for name in (TOGETHER, PEER))
    each = "; ".join(f"{name} {duration(t.median)} ±{t.spread:.0%}" for name, t in step.items())
    return {
        "name": f"{comm.size} ranks, {workload.shape}, batch {workload.batch}",
        "summary": f"{gains[ALONE]:.2f}x one rank (target {TARGET}x for two), {gains[PEER]:.2f}x DDP; a step: {each}; "
        f"the costs differ by {gap:.1e}",
        "gains": gains,
        "step": {name: t._asdict() for name, t in step.items()},
        "steps_per_call": workload.steps,
        "cost_gap": gap,
    }


def main(arguments: Sequence[str] | None = None) -> int:
    """The status is 1 if the costs disagree."""
    parser = argparse.ArgumentParser("mpiexec -n 2 python -m bench.ranks", description=__doc__)
    add = parser.add_argument
    add("--images", type=Path, default=workloads.FASHION_MNIST, help="the folder of Fashion-MNIST")
    add("--steps", type=int, default=10, help="in each timed call")
    add("--turns", type=int, default=3)
    add("--reuse", action="store_true", help="keep the starting weights between runs")
    add("--toy", action="store_true", help="tiny sizes, to try the benchmark itself")
    add("--out", type=Path, default=RESULTS / "ranks.json")
    options, comm = parser.parse_args(arguments), MPI.COMM_WORLD
    if comm.size < 2:
        parser.error("this needs two ranks or more")
    problem, wide = None, workloads.CPU["wide"]
    if comm.rank == 0 and options.toy:
        problem = Problem.of(workloads.toy(wide.workload))
    elif comm.rank == 0:
        problem = workloads.named_problem(wide, options.images, options.reuse).first(BATCH, options.steps)
    problem = comm.bcast(problem)
    assert problem
    with tempfile.TemporaryDirectory() as folder:
        epochs = {
            ALONE: with_gpubp(problem, None),
            TOGETHER: with_gpubp(problem, comm),
            PEER: with_torch(problem, comm, comm.bcast(f"{folder}/gloo")),
        }
        agreed = True
        if comm.rank:
            follow(epochs, comm)
        else:
            row = lead(epochs, problem, options.turns, comm)
            named_rows.keep([row], options.out, ["torch", "mpi4py", "mpich"])
            agreed = row["cost_gap"] <= COST_TOLERANCE
        torch.distributed.destroy_process_group()
        comm.Barrier()
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
