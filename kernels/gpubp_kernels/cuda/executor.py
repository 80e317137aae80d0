"""A plan's launches put together into programs: several steps, chunks of one step, or steps shared with other ranks."""

from collections.abc import Iterator
from typing import NamedTuple

from gpubp_kernels.cuda.collective import Collective, SharedProgram
from gpubp_kernels.cuda.gpu import Command, clear
from gpubp_kernels.cuda.plans import PLANS
from gpubp_kernels.cuda.plans.base import Batch, Epilogue, Settings, Stored, unmarked
from gpubp_kernels.cuda.program import Program
from gpubp_kernels.cuda.state import DeviceState
from gpubp_kernels.cuda.work import Work
from gpubp_kernels.formulas import UpdateRule

_KEPT_PROGRAMS = 24


class PlanChoice(NamedTuple):
    plan: str
    settings: tuple[tuple[str, int], ...] = ()  # those that are not the plan's own


class Update(NamedTuple):
    rule: UpdateRule
    clip: bool
    collective: Collective | None


class ProgramSpec(NamedTuple):
    """What to do with staged batches of so many `rows` each. Without an update, a gradient is only stored."""

    rows: tuple[int, ...]
    accumulate: bool = False
    update: Update | None = None
    whole: tuple[int, ...] = ()  # each batch's rows on all ranks, so that all tell their shared programs apart alike


class Executor:
    """A plan, with the programs that have been made of it."""

    def __init__(self, state: DeviceState, work: Work, choice: PlanChoice) -> None:
        self.name, self.plan = choice.plan, PLANS[choice.plan](state, work, Settings(choice.settings))
        self._programs: dict[ProgramSpec, Program] = {}

    def program(self, spec: ProgramSpec) -> Program:
        program = self._programs.pop(spec, None) or self._make(spec)
        self._programs[spec] = program
        if len(self._programs) > _KEPT_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        return program

    def _make(self, spec: ProgramSpec) -> Program:
        plan = self.plan
        commands = [step for i, rows in enumerate(spec.rows) for step in self._step(plan.batch(i, rows), spec)]
        commands.append(plan.reduce_costs(len(spec.rows)))
        if spec.update and spec.update.collective:
            return SharedProgram(commands, plan.state.streams, spec.update.collective)
        return Program(commands, plan.state.streams)

    def _step(self, batch: Batch, spec: ProgramSpec) -> Iterator[Command]:
        plan, update = self.plan, spec.update
        if not plan.work.goal.backward:
            yield from plan.forward(batch)
        elif update and not (spec.accumulate or update.clip or update.collective or plan.work.layerwise):
            yield from unmarked(plan.backward(batch, Epilogue("UPDATE", update.rule)))
        else:
            stored = (
                plan.backward(batch, Epilogue("STORE", accumulate=spec.accumulate)) if batch.rows else self._zeros()
            )
            yield from self._summed(stored, update.collective) if update and update.collective else unmarked(stored)
            if update:
                yield from plan.update(batch, update.rule, update.clip)

    def _zeros(self) -> Iterator[Command | Stored]:
        """The gradient of a rank that has no rows in this batch."""
        yield clear(self.plan.state.gradient)
        yield from map(Stored, reversed(self.plan.state.architecture.blocks))

    def _summed(self, items: Iterator[Command | Stored], collective: Collective) -> Iterator[Command]:
        """All-reduce each block's gradient as soon as it is stored, beside the rest of the backward pass."""
        state = self.plan.state
        for item in items:
            if isinstance(item, Stored):
                stop = [collective.earliest_stop(state.status)] if item.block == state.architecture.blocks[-1] else []
                yield state.streams.aside([*stop, collective.sum(state.layout.whole(state.gradient, item.block))])
            else:
                yield item
        yield state.streams.join()
