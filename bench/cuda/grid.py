"""The networks, batches and precisions at which the plans are timed against each other."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import gpubp
from bench import workloads
from gpubp.benchmark.workload import Workload
from gpubp.blueprint import Blueprint
from gpubp_kernels.cuda import choice
from gpubp_kernels.cuda.work import Limits, Work
from gpubp_kernels.lowering import Goal

_COMMON, _ALL = ("float32", "bf16"), ("float32", "bf16", "tf32", "float64")
# A ladder of batches crosses the thresholds on rows and on work. Those on a network's size need a network on each side.
_NETWORKS = {
    (784, 256, 128, 10): _ALL,
    (32, 64, 64, 64, 64, 16): _ALL,
    (784, 1024, 1024, 10): _ALL,
    (20, 64, 64, 4): _COMMON,
    (64, 128, 64, 10): ("bf16",),  # the widest for the narrow plan on chip
    (64, 144, 64, 10): ("bf16",),  # just past that
    (128, 128, 32, 10): ("float32",),  # the largest first layer that the small plan takes in its one kernel
    (144, 128, 32, 10): ("float32",),  # just past that
    (784, 256, 448, 10): _COMMON,  # nearly the most weights for the small plan
    (784, 256, 512, 10): _COMMON,  # just past that
    (32, 2048, 10): _COMMON,  # the widest for the small plan
    (32, 2304, 10): _COMMON,  # just past that
    (*[32] * 8, 10): _COMMON,  # the deepest for one kernel
    (*[32] * 9, 10): _COMMON,  # just past that
    (32, 128, 128, 128, 128, 3): _COMMON,  # in bf16, the narrow plan off chip
    (1024, 2048, 2048, 1000): _COMMON,
}
_BATCHES = [1 << power for power in range(3, 19)]
_COARSE = (16, 128, 1024, 8192, 65_536)
_MOST_FLOP = 1e11  # in a step
_LEAST_STEPS, _MOST_STEPS, _EPOCH_VALUES = 4, 64, 1 << 23
_OPTIMIZER = gpubp.Adam(1e-4)  # gentle, so that rounding does not drive the plans' costs apart

BESIDE_A_THRESHOLD, COARSE, FINE = range(3)


class Point(NamedTuple):
    workload: Workload
    plans: list[str]  # those that are eligible
    default: str
    rank: int  # how much it tells: the lower, the sooner it is timed


def point_at(workload: Workload, limits: Limits, rank: int = FINE) -> Point:
    blueprint = Blueprint.checked(workload.layers, workload.activation, workload.cost, None, workload.precision, 0)
    case = (
        blueprint.architecture,
        Work(workload.batch, Goal(backward=True), plain_input=workload.precision != "float64"),
        limits,
    )
    return Point(workload, choice.eligible(*case), str(choice.choose(*case)), rank)


def _ladder(layers: tuple[int, ...], precision: str, limits: Limits) -> Iterator[Point]:
    rungs = []
    for batch in _BATCHES:
        steps = min(max(_EPOCH_VALUES // (batch * max(layers[0], layers[-1])), _LEAST_STEPS), _MOST_STEPS)
        workload = Workload(layers, batch, 1 << int(math.log2(steps)), optimizer=_OPTIMIZER, precision=precision)
        if workload.flop <= _MOST_FLOP:
            rungs.append(point_at(workload, limits))
    beside = {rung.workload.batch for pair in pairwise(rungs) if pair[0].default != pair[1].default for rung in pair}
    for rung in rungs:
        batch = rung.workload.batch
        yield rung._replace(rank=BESIDE_A_THRESHOLD if batch in beside else COARSE if batch in _COARSE else FINE)


def points(limits: Limits) -> list[Point]:
    """Most telling first: both sides of each change of the default plan, then a coarse ladder, then the gaps in it."""
    ladders = [
        list(_ladder(layers, precision, limits))
        for layers, precisions in _NETWORKS.items()
        for precision in precisions
        if choice.precision_in_use(precision, limits) == precision
    ]

    def distance(point: Point, ladder: list[Point]) -> float:
        beside = [other.workload.batch for other in ladder if other.rank == BESIDE_A_THRESHOLD] or _BATCHES[:1]
        return min(abs(math.log2(point.workload.batch / batch)) for batch in beside)

    ranked = [((point.rank, distance(point, ladder)), point) for ladder in ladders for point in ladder]
    return [point for _, point in sorted(ranked, key=lambda pair: pair[0])]


def toy_points(limits: Limits) -> list[Point]:
    """For a rehearsal: every plan is eligible at one, and the default changes between them."""
    workload = workloads.toy(workloads.CUDA["narrow"].workload)
    return [point_at(replace(workload, batch=batch), limits, BESIDE_A_THRESHOLD) for batch in (16, 40)]
