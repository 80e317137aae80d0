"""Steps shared among ranks. Each layer's gradient is summed over them while the next one is computed."""

import math

import numpy as np

from gpubp_kernels.contract import Data, Engine, Steps, Team, share
from gpubp_kernels.cpu.jobs import ALL_PHASES, Runner


def train(engine: Engine, runner: Runner, data: Data, steps: Steps, team: Team) -> float:
    """`Engine.train`, on a runner whose plan is in stages."""
    total, slices, job = steps.total, runner.memory.slices, runner.job
    for i, (scale, penalty) in enumerate(steps.factors.tolist()):
        start = steps.start + i * steps.batch
        rows = min(steps.batch, data.x.shape[0] - start)
        mine = share(rows, team)
        step = steps._replace(start=start + mine.start, coefficients=steps.coefficients[i:])
        runner.describe(data, len(mine), steps.factors[i : i + 1], step, engine.steps)
        job["batch_offset"], job["stored"] = mine.start, True
        passes = runner.memory.n_stages * -(-len(mine) // runner.kind.choice.chunk)
        cost = _sum_gradients(runner, passes, team)
        if not math.isfinite(cost):
            return math.nan
        engine.steps += 1
        runner.run_phases(range(passes, ALL_PHASES))
        if job["failed"]:
            return math.nan
        total += rows * (scale * cost + penalty / 2 * float(slices["squares"].sum()))
    return total


def _sum_gradients(runner: Runner, passes: int, team: Team) -> float:
    """Run the step's first `passes` phases, of which the last few each finish a layer's gradient. Returns the cost."""
    gradient, starts = runner.memory.gradient[0], runner.layout.starts
    if not passes:
        gradient[:] = 0
    waits, done = [], 0
    for layer in reversed(range(len(starts) - 1)):
        if passes:
            runner.run_phases(range(done, done := passes - layer))
        waits.append(team.start_sum(gradient[starts[layer] : starts[layer + 1]]))
    cost = np.array([runner.memory.slices["cost"].sum() if passes else 0.0])
    for wait in [*waits, team.start_sum(cost)]:
        wait()
    return float(cost[0])
