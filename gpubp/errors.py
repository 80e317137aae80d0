"""The exceptions that gpubp adds to ValueError and TypeError, and its warning."""

from gpubp_kernels.backend import DeviceError as DeviceError


class DivergenceError(ValueError):
    """The cost stopped being finite. The network's weights still are."""


class TrainingWarning(UserWarning):
    """The cost is finite, but the network that `fit` left is of no use."""
