"""Feed-forward networks, trained by explicit backpropagation on fused CPU and CUDA kernels."""

from typing import TYPE_CHECKING

from gpubp import ops, pickled_names
from gpubp.activations import Activation
from gpubp.costs import Cost
from gpubp.errors import DeviceError, DivergenceError, FallbackWarning, TrainingWarning
from gpubp.export import from_torch, to_onnx, to_torch
from gpubp.finite_differences import check_gradients
from gpubp.history import History
from gpubp.layers import LayerNorm, Residual
from gpubp.network import Network, load
from gpubp.optimizers import LBFGS, SGD, Adam, AdamW, RMSprop
from gpubp.results import Evaluation, Gradients
from gpubp.schedules import Cosine, OnPlateau, Step, Warmup
from gpubp.stopping import EarlyStopping
from gpubp.tabular.predictor import Predictor
from gpubp.tabular.train import train

pickled_names.register()

if TYPE_CHECKING:
    from gpubp.estimators import MLPClassifier, MLPRegressor
else:

    def __getattr__(name: str) -> type:
        """The estimators are imported on first use, as scikit-learn takes about a second."""
        if name not in ("MLPClassifier", "MLPRegressor"):
            raise AttributeError(f"module 'gpubp' has no attribute {name!r}")
        from gpubp import estimators

        return getattr(estimators, name)


__all__ = [
    "LBFGS",
    "SGD",
    "Activation",
    "Adam",
    "AdamW",
    "Cosine",
    "Cost",
    "DeviceError",
    "DivergenceError",
    "EarlyStopping",
    "Evaluation",
    "FallbackWarning",
    "Gradients",
    "History",
    "LayerNorm",
    "MLPClassifier",
    "MLPRegressor",
    "Network",
    "OnPlateau",
    "Predictor",
    "RMSprop",
    "Residual",
    "Step",
    "TrainingWarning",
    "Warmup",
    "check_gradients",
    "from_torch",
    "load",
    "ops",
    "to_onnx",
    "to_torch",
    "train",
]
