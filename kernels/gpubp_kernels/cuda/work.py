"""What every choice of a plan or a tile starts from: the work, and the card's limits."""

from typing import NamedTuple

from gpubp_kernels.architecture import Architecture
from gpubp_kernels.formulas import Unit
from gpubp_kernels.lowering import DenseForward, Goal, lower

FUSED_LAYERS = 8  # the most that one kernel takes; see Layers in records.cuh
STATIC_SHARED = 1024  # bytes, which count towards a block's limit too


class Limits(NamedTuple):
    capability: int  # 90 for compute capability 9.0
    multiprocessors: int
    shared: int  # the most bytes of shared memory that a block may ask for
    memory: int  # bytes


class Work(NamedTuple):
    """What a plan is made for."""

    capacity: int  # the most rows at once
    goal: Goal
    plain_input: bool = False  # aligned float32 rows that need no scaling
    layerwise: bool = False  # each block's gradient is to be stored as soon as it can be had

    def units(self, architecture: Architecture) -> list[Unit]:
        stages = lower(architecture, self.goal)
        return [stage.hidden.unit for stage in stages if isinstance(stage, DenseForward) and stage.hidden]
