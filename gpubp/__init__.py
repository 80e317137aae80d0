"""Feed-forward networks, trained by explicit backpropagation on fused CPU and CUDA kernels."""

from gpubp import ops
from gpubp.activations import Activation
from gpubp.costs import Cost
from gpubp.errors import DeviceError, DivergenceError
from gpubp.finite_differences import check_gradients
from gpubp.history import History
from gpubp.network import Network, load
from gpubp.optimizers import SGD, Adam, AdamW, RMSprop
from gpubp.results import Evaluation, Gradients

__all__ = [
    "SGD",
    "Activation",
    "Adam",
    "AdamW",
    "Cost",
    "DeviceError",
    "DivergenceError",
    "Evaluation",
    "Gradients",
    "History",
    "Network",
    "RMSprop",
    "check_gradients",
    "load",
    "ops",
]
