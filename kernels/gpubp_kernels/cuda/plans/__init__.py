"""The ways to run a step. Each turns a staged batch into a list of launches."""

from collections.abc import Callable

from gpubp_kernels.cuda.plans.base import Plan, Settings
from gpubp_kernels.cuda.plans.general import GeneralPlan
from gpubp_kernels.cuda.plans.library import LibraryPlan
from gpubp_kernels.cuda.plans.narrow import NarrowPlan
from gpubp_kernels.cuda.plans.small import SmallPlan
from gpubp_kernels.cuda.state import DeviceState
from gpubp_kernels.cuda.work import Work

PLANS: dict[str, Callable[[DeviceState, Work, Settings], Plan]] = {
    "general": GeneralPlan,
    "small": SmallPlan,
    "narrow": NarrowPlan,
    "library": LibraryPlan,
}

__all__ = ["PLANS", "Plan"]
