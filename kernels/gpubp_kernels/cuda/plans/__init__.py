"""The ways to run a step. Each turns a staged batch into a list of launches."""

from collections.abc import Callable

from gpubp_kernels.cuda.narrow_tiling import narrow_tiling
from gpubp_kernels.cuda.plans.base import Plan, Settings
from gpubp_kernels.cuda.plans.general import GeneralPlan
from gpubp_kernels.cuda.plans.library import LibraryPlan
from gpubp_kernels.cuda.plans.narrow import OnChipPlan
from gpubp_kernels.cuda.plans.narrow_off_chip import OffChipPlan
from gpubp_kernels.cuda.plans.small import SmallPlan
from gpubp_kernels.cuda.state import DeviceState
from gpubp_kernels.cuda.work import Work


def _narrow_plan(state: DeviceState, work: Work, settings: Settings) -> Plan:
    tiling = narrow_tiling(state.architecture, work, state.gpu.limits)
    return OnChipPlan(state, work, settings, tiling) if tiling else OffChipPlan(state, work, settings)


PLANS: dict[str, Callable[[DeviceState, Work, Settings], Plan]] = {
    "general": GeneralPlan,
    "small": SmallPlan,
    "narrow": _narrow_plan,
    "library": LibraryPlan,
}

__all__ = ["PLANS", "Plan"]
