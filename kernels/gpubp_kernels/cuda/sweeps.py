"""One pass over all rows of a feed, in their own order: to check them, or for their outputs or their gradient."""

from typing import Any, NamedTuple

import numpy as np

from gpubp_kernels.backend import Array
from gpubp_kernels.contract import NonFiniteInputError
from gpubp_kernels.cuda.executor import Executor, ProgramSpec
from gpubp_kernels.cuda.feed import Feed
from gpubp_kernels.cuda.staging import Stager
from gpubp_kernels.cuda.state import NEVER, DeviceState
from gpubp_kernels.cuda.step_table import StepTable

_ONLY_STEP = slice(0, 1)


def is_finite(state: DeviceState, feed: Feed, rows: range) -> bool:
    """Whether these rows are, once scaled and converted."""
    stager, table = Stager(state, feed), _one_batch(state, feed)
    for first in rows[:: feed.most_rows]:
        stager.fill(state.gpu.stream, table, _ONLY_STEP, first, min(feed.most_rows, rows.stop - first))
    return not state.catch_up()


class Swept(NamedTuple):
    cost: float  # sum(weight * C_x)
    outputs: Array = None  # on the device, unless the goal goes backward
    by_input: Array = None  # on the device, if the goal has it


def sweep(executor: Executor, feed: Feed, scale: float, **step: Any) -> Swept:
    """Reach the plan's goal in chunks of its capacity. A gradient by the parameters is left in `DeviceState.gradient`.

    `step` has further fields of the Step record, which stays staged.
    """
    plan, n_rows = executor.plan, feed.data.x.shape[0]
    state, capacity, goal, stream = plan.state, plan.work.capacity, plan.work.goal, plan.state.gpu.stream
    sizes = state.architecture.sizes
    widths = {"by_input": sizes[0]} if goal.inputs else {} if goal.backward else {"outputs": sizes[-1]}
    results = {name: state.gpu.xp.empty((n_rows, width), plan.real) for name, width in widths.items()}
    stager, table = Stager(state, feed, plan.staging), _one_batch(state, feed, scale=scale, **step)
    plan.prepare()
    for first in range(0, n_rows, capacity):
        rows = min(capacity, n_rows - first)
        program = executor.program(ProgramSpec((rows,), accumulate=goal.backward and first > 0))
        stager.fill(stream, table, _ONLY_STEP, first, rows, **{name: array[first] for name, array in results.items()})
        program.run(stream)
    table.fetch(stream)
    (total,) = table.totals()
    if total["bad_input"]:
        state.catch_up()
        raise NonFiniteInputError
    return Swept(float(total["cost"]), **results)


def _one_batch(state: DeviceState, feed: Feed, **step: Any) -> StepTable:
    """All rows as the batch of a step so late that a cost that is not finite stops no training."""
    data, table = feed.data, state.next_table()
    fields = {"count": NEVER, "y_scale": data.y_scale, "y_shift": data.y_shift, "rows": data.x.shape[0]}
    with np.errstate(over="ignore"):
        table.load(state.records.make("Step", **fields | step).reshape(1))
    table.send(state.gpu.stream)
    return table
