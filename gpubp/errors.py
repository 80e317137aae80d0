"""The exceptions that gpubp adds to ValueError and TypeError."""


class DivergenceError(ValueError):
    """The cost stopped being finite. The network's weights still are."""


class DeviceError(RuntimeError):
    """The GPU that was asked for cannot be used."""
