"""Comparing a plan with the array engine, on the GPU that is about to use it.

The comparison takes made-up weights and rows. On a user's own, a gradient near a minimum is mostly rounding, and the
choice of plan would depend on when a run was resumed.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np

from gpubp_kernels import formulas
from gpubp_kernels.array_engine import ArrayEngine
from gpubp_kernels.backend import HostArray
from gpubp_kernels.contract import Architecture, Data, Engine, Steps
from gpubp_kernels.cuda.choice import Work
from gpubp_kernels.cuda.gpu import Gpu

MakeEngine = Callable[[Architecture, Gpu, str, int], Engine]

_CHECKED = ("narrow", "library")  # the plans that use tensor cores or a library
_ROWS = 300  # more than a tile, and no multiple of one
_WIDTHS = (70, 150, 40, 100, 10)  # the library plan's kernels are the same for every shape, so these stand for any
_TRIES = 3  # a layer of two or three ReLUs can hang on one rounding; a fault shows every time
# bf16 flips a few ReLUs in a thousand, which moves a gradient by several percent. A misplaced value moves it by 100%.
_TOLERANCE = 0.25
_DESCENT = formulas.rule(lambda w, g, moments, t, rate: [w - rate * g], 0)


def fault(make: MakeEngine, gpu: Gpu, architecture: Architecture, plan: str, work: Work) -> str | None:
    """What is wrong with `plan`, if anything. Each case is tried once in a process."""
    if plan not in _CHECKED:
        return None
    if plan == "library":
        hidden = architecture.hidden[: len(_WIDTHS) - 2]
        architecture = replace(architecture, sizes=(*_WIDTHS[: len(hidden) + 1], _WIDTHS[-1]), hidden=hidden)
        work = Work(_ROWS, work.backward, work.dropout[: len(hidden)])
    return _fault(make, gpu, architecture, plan, work)


@lru_cache(maxsize=256)
def _fault(make: MakeEngine, gpu: Gpu, architecture: Architecture, plan: str, work: Work) -> str | None:
    try:
        for seed in range(_TRIES):
            if (gap := _difference(make(architecture, gpu, plan, work.capacity), work, seed)) <= _TOLERANCE:
                return None
    except MemoryError:
        raise
    except Exception as error:  # a library that is missing or has no such product, or a kernel that does not compile
        return f"{type(error).__name__}: {error}"
    return f"its results differ from the array engine's by {gap:.2g} of their size"


def _difference(engine: Engine, work: Work, seed: int) -> float:
    """The largest relative distance from the array engine's outputs, or from a layer's step. It sets the weights."""
    architecture, rows, rng = engine.architecture, min(_ROWS, work.capacity), np.random.default_rng(seed)
    flat = rng.uniform(-0.1, 0.1, architecture.n_parameters).astype(architecture.dtype)
    for w in architecture.split(flat)[0]:
        w *= 20 / np.sqrt(w.shape[1])  # keeps the activations at a size of about 1
    x = rng.uniform(-1, 1, (rows, architecture.sizes[0])).astype(np.float32 if work.plain_input else np.float64)
    data = Data(x, rng.integers(0, min(2, architecture.sizes[-1]), rows))  # few classes, so that rows do not cancel
    expected, found = (list(_results(each, flat, data, work)) for each in (ArrayEngine(architecture), engine))
    gaps = [0.0]
    with np.errstate(all="ignore"):
        for wanted, got in zip(expected, found, strict=True):
            if 0 < (size := np.linalg.norm(wanted.astype(np.float64))) < np.inf:  # else the formulas dislike these rows
                gaps.append(float(np.nan_to_num(np.linalg.norm(got - wanted) / size, nan=np.inf, posinf=np.inf)))
    return max(gaps)


def _results(engine: Engine, flat: HostArray, data: Data, work: Work) -> Iterator[HostArray]:
    engine.write(0, flat)
    if not work.backward:
        yield engine.forward(data)[1]
        return
    rate = 1e4  # so that even a vanishing gradient shows beside the weight
    coefficients, factors = _DESCENT.table(np.ones(1), np.array(rate)), np.array([[1 / len(data.x), 0.0]])
    yield np.array([engine.train(data, Steps(_DESCENT, coefficients, factors, 0, len(data.x), 1, None, work.dropout))])
    for w, b in zip(*engine.architecture.split(flat - engine.read(0)), strict=True):
        yield np.append(w, b)
