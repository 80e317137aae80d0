"""The exceptions that gpubp adds to ValueError and TypeError, and its warning."""


class DivergenceError(ValueError):
    """The cost stopped being finite. The network's weights still are."""


class DeviceError(RuntimeError):
    """The GPU that was asked for cannot be used."""


class TrainingWarning(UserWarning):
    """The cost is finite, but the network that `fit` left is of no use."""
