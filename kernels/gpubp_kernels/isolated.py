"""One kernel of the backward pass on its own, for timing. Training does not use this."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Literal

from gpubp_kernels.array_engine import ArrayEngine
from gpubp_kernels.backend import Array, DeviceError, on_gpu, to_host
from gpubp_kernels.contract import Data, Engine, Steps
from gpubp_kernels.cpu.engine import CpuEngine
from gpubp_kernels.cuda import sweeps
from gpubp_kernels.cuda.engine import CudaEngine
from gpubp_kernels.cuda.feed import feed_for
from gpubp_kernels.cuda.plans.base import Epilogue
from gpubp_kernels.cuda.program import Program
from gpubp_kernels.cuda.trial import Form, Task
from gpubp_kernels.cuda.work import Work
from gpubp_kernels.lowering import DenseBackward, Goal, OuterProduct, Stage, lower

KernelName = Literal["delta", "gradient"]
Repeat = Callable[[int], None]

_REPEATS = 16  # of one kernel in a graph, so that its launches do not count


def isolate(engine: Engine, name: KernelName, layer: int, data: Data, steps: Steps) -> Repeat:
    """Backpropagate placed `data` as one batch, and return what repeats one kernel so many times and then waits.

    "delta" is that of a hidden `layer`, counted from 0, with its Hadamard factor. "gradient" is that of any layer's
    weights and biases, with the update of the first of `steps`, whose moments the engine must hold. Parameters may
    change.
    """
    if isinstance(engine, CpuEngine):
        runner = engine.runner_in_stages(data, steps)
        stages = [stage for _, stage in runner.memory.table.stages]
        runner.run_phases(range(len(stages) - len(engine.architecture.blocks)))  # all but the gradients
        return partial(runner.repeat_phase, stages.index(_find(stages, name, layer)))
    if isinstance(engine, CudaEngine):
        return _on_a_plan(engine, name, layer, data, steps)
    assert isinstance(engine, ArrayEngine)
    return _on_arrays(engine, name, layer, data, steps)


def _on_arrays(engine: ArrayEngine, name: KernelName, layer: int, data: Data, steps: Steps) -> Repeat:
    device, goal = data.x.device if on_gpu(data.x) else nullcontext(), Goal(backward=True)
    stage = _find(lower(engine.architecture, goal), name, layer)
    with device:
        done = engine.backpropagate(data, goal)

    def once() -> Array:
        if isinstance(stage, DenseBackward):
            done.run(stage)
            return done.values[stage.then.delta]
        (_, weight, bias), delta = stage.block, done.values[stage.delta]
        outer = [(weight, delta.T @ done.values[stage.a_in])] if weight and stage.a_in else []
        for parameter, g in *outer, (bias, delta.sum(axis=0)):
            _, *updated = steps.rule.apply(g, [parameter.view(slot) for slot in engine.slots], steps.coefficients[0])
        return updated[0]

    def repeat(count: int) -> None:
        with device:
            for _ in range(count):
                result = once()
            to_host(result[:1])

    return repeat


def _find(stages: Sequence[Stage], name: KernelName, layer: int) -> DenseBackward | OuterProduct:
    if name == "delta":
        return next(s for s in stages if isinstance(s, DenseBackward) and s.then.delta.layer == layer + 1)
    return next(s for s in stages if isinstance(s, OuterProduct) and s.delta.layer == layer + 1)


def _on_a_plan(engine: CudaEngine, name: KernelName, layer: int, data: Data, steps: Steps) -> Repeat:
    state, n_rows = engine.state, data.x.shape[0]
    with state.gpu.selected():
        task = Task(Work(n_rows, Goal(backward=True)), Form.of(data))
        if not (executor := engine.selector.executor(task, [n_rows], excluded=frozenset({"narrow", "small"}))):
            raise DeviceError(f"no plan that has separate kernels works on the {state.gpu.name}; run gpubp check")
        step = {"count": engine.steps, "coefficients": [*steps.coefficients[0]]}
        sweeps.sweep(executor, feed_for(state, data), steps.factors[0, 0], **step)
        batch, update = executor.plan.batch(0, n_rows), Epilogue("UPDATE", steps.rule)
        once = list(executor.plan.isolated(batch, _find(executor.plan.stages, name, layer), update))
    single, several = (Program(once * count, state.streams) for count in (1, _REPEATS))

    def repeat(count: int) -> None:
        with state.gpu.selected():
            state.rounded_is_current &= executor.plan.keeps_rounded
            for program in [several] * (count // _REPEATS) + [single] * (count % _REPEATS):
                program.run(state.gpu.stream)
            state.catch_up()

    return repeat
