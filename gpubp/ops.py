"""The functions that activations and costs are written with, beside + - * / ** and comparisons."""

from gpubp_kernels.symbolic.ops import *  # noqa: F403
from gpubp_kernels.symbolic.ops import __all__ as __all__
