"""Steps shared among ranks. The all-reduce of each block's gradient is begun before the next one is computed."""

import math

import numpy as np

from gpubp_kernels.backend import HostArray
from gpubp_kernels.contract import Data, Engine, ProcessGroup, Steps, share
from gpubp_kernels.cpu.jobs import ALL_PHASES, Runner


def train(engine: Engine, runner: Runner, data: Data, steps: Steps, group: ProcessGroup) -> HostArray:
    """`Engine.train`, on a runner whose plan is in stages."""
    objectives, slices, job = np.full(len(steps.factors), np.nan), runner.memory.slices, runner.job
    for i, (epoch, start, rows) in enumerate(np.transpose(steps.places(data.x.shape[0])).tolist()):
        (scale, penalty), mine = steps.factors[i].tolist(), share(rows, group)
        epoch = None if steps.epoch is None else epoch
        step = steps._replace(start=start + mine.start, epoch=epoch, coefficients=steps.coefficients[i:])
        runner.describe(data, len(mine), steps.factors[i : i + 1], step, engine.steps)
        job.batch_offset, job.stored = mine.start, True
        passes = len(runner.memory.table.stages) * -(-len(mine) // runner.kind.choice.chunk)
        cost = _sum_gradients(runner, passes, group)
        if not math.isfinite(cost):
            break
        engine.steps += 1
        runner.run_phases(range(passes, ALL_PHASES))
        if job.failed:
            break
        objectives[i] = rows * (scale * cost + penalty / 2 * float(slices["squares"].sum()))
    return objectives


def _sum_gradients(runner: Runner, passes: int, group: ProcessGroup) -> float:
    """Run the step's first `passes` phases, of which the last few each finish a block's gradient. Returns the cost."""
    gradient, starts = runner.memory.gradient[0], runner.layout.starts
    if not passes:
        gradient[:] = 0
    waits, done = [], 0
    for block in reversed(range(len(starts) - 1)):
        if passes:
            runner.run_phases(range(done, done := passes - block))
        waits.append(group.start_all_reduce(gradient[starts[block] : starts[block + 1]]))
    cost = np.array([runner.memory.slices["cost"].sum() if passes else 0.0])
    for wait in [*waits, group.start_all_reduce(cost)]:
        wait()
    return float(cost[0])
