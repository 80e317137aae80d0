"""What the classifier and the regressor share."""

from __future__ import annotations

import math
import os
import warnings
from abc import ABC, abstractmethod
from itertools import pairwise
from numbers import Number, Real
from operator import is_
from typing import Any, Self

import numpy as np
from sklearn import config_context, get_config
from sklearn.base import BaseEstimator, is_regressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.utils import assert_all_finite, check_array, check_random_state, column_or_1d
from sklearn.utils._param_validation import Interval, StrOptions  # no public form; pyproject.toml bounds the version
from sklearn.utils.validation import check_is_fitted, check_non_negative, validate_data

from gpubp import export
from gpubp.costs import Cost
from gpubp.data.inputs import all_finite
from gpubp.data.scaling import Moments
from gpubp.devices import PRECISIONS
from gpubp.estimators import saving
from gpubp.estimators.raw import RawView
from gpubp.estimators.rows import EncodedRows
from gpubp.estimators.running import Running, has_moved
from gpubp.estimators.solvers import Monitor, make_optimizer
from gpubp.layers import Layer
from gpubp.network import Network
from gpubp.optimizers import LBFGS
from gpubp.tabular.target import TargetSpec
from gpubp.training.epoch_settings import Listener
from gpubp_kernels.backend import HostArray

ADDED_CONSTRAINTS = {
    "device": [str],
    "precision": [StrOptions({"auto", *PRECISIONS})],
    "dropout": [Interval(Real, 0, 1, closed="left"), "array-like"],
    "standardize": ["boolean"],
    "autotune": ["boolean"],
}
_DTYPES = (np.float64, np.float32, np.float16, np.uint8)  # any other becomes the first
_AUTO_BATCH = 200
_LBFGS_FAILURES = {
    None: "max_iter was reached",
    "evaluations": "max_fun was reached",
    "stalled": "the line search found no lower loss",
}


class BaseMLP(BaseEstimator, ABC):
    autotune = False  # this and the next three are the values for a pickle that names none
    _running: Running | None = None  # while `partial_fit` alone has trained a standardising model
    _target_name = "y"
    _valid: tuple[Any, ...] = ()  # the parameters as `partial_fit` last checked them
    _raw: RawView
    _monitor: Monitor | None
    loss_curve_: list[float]
    _device: str  # the `device` that the network was last sent to
    _dtype: np.dtype[Any]  # of the results

    def _keep(self, parameters: dict[str, Any]) -> None:
        """Store a constructor's `locals()` untouched, as scikit-learn asks."""
        self.__dict__.update((name, value) for name, value in parameters.items() if name != "self")

    @abstractmethod
    def _learn_targets(self, y: Any, weight: HostArray | None, incremental: bool) -> None:
        """Set `n_outputs_`, `out_activation_` and whatever `_encode` needs, from the first targets."""

    @abstractmethod
    def _encode(self, X: Any, y: Any, weight: HostArray | None, incremental: bool) -> EncodedRows: ...

    @abstractmethod
    def _objective(self) -> tuple[str | Cost, HostArray | None]:
        """The network's cost, and `RawView`'s `last`."""

    @abstractmethod
    def _target(self, name: str) -> TargetSpec:
        """How the network's outputs map to the results of `predict`, for a model file."""

    def _target_moments(self, y: Any, weight: HostArray | None) -> Moments | None:
        return None

    def _rescale_targets(self, moments: Moments | None) -> bool:
        """Update the targets' scaling from `moments`, and say whether that changed anything."""
        return False

    def _strata(self, y: HostArray, n_held_out: int) -> HostArray | None:
        return None

    def _loss(self, cost: float, net: Network, weight: float) -> float:
        """scikit-learn's loss, from the network's cost on batches of about this `weight`."""
        return cost

    def _loss_needs_weights(self) -> bool:
        return False

    # Fitting

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on X and y, from new weights unless `warm_start` is set."""
        if not get_config()["skip_parameter_validation"]:
            self._validate_params()
        with config_context(skip_parameter_validation=True):  # of the scikit-learn functions that `_fit` calls
            return self._fit(X, y, sample_weight, incremental=False)

    def _is_stochastic(self) -> bool:
        if self.solver == "lbfgs":
            raise AttributeError("partial_fit is only available for stochastic optimizers. lbfgs is not stochastic.")
        return True

    def _fit(self, X: Any, y: Any, sample_weight: Any, incremental: bool) -> Self:
        hidden = list(self.hidden_layer_sizes) if np.iterable(self.hidden_layer_sizes) else [self.hidden_layer_sizes]
        if any(isinstance(width, Layer) for width in hidden):
            raise TypeError("hidden_layer_sizes takes only widths: for Residual or LayerNorm, use gpubp.Network")
        if any(size <= 0 for size in hidden):
            raise ValueError(f"hidden_layer_sizes must be > 0, got {hidden}.")
        if incremental and self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        first = not (self.__sklearn_is_fitted__() and (self.warm_start or incremental))
        given_y, (X, y) = y, self._checked(X, y, first)
        if sample_weight is not None:
            if incremental and not np.any(sample_weight) and np.shape(sample_weight) in ((), X.shape[:1]):
                return self
            sample_weight = _checked_weights(sample_weight, X.shape[0])
        if first:
            self.__dict__.pop("_raw", None)  # should the rest fail, old weights must not answer for new labels
            self._learn_targets(y, sample_weight, incremental)
            name = getattr(given_y, "name", None)
            self._target_name = name if isinstance(name, str) and hasattr(self, "feature_names_in_") else "y"
        rows = self._encode(X, y, sample_weight, incremental)
        if incremental and rows.class_weight is not None and not np.any(rows.weight):
            return self

        layers = X.shape[1], *hidden, self.n_outputs_
        if first:
            self._start(rows, y, layers, incremental)
        net = self._raw.network_to_train()
        self._check_unchanged(net, layers)
        running = None if first else self._running
        if running and (running.is_due(len(rows.y)) or not incremental) and self._follow(running, net, rows, y):
            rows = self._encode(X, y, sample_weight, incremental)
        if self.device != self._device:
            net.to(self.device)
            self._device = self.device
        if not incremental:
            net.reset_optimizer()
            self._running = None  # `fit` has a whole training set
        if self.solver != "lbfgs":
            self._descend(net, rows, incremental)
        else:
            self._minimise(net, rows)
        return self

    def _check_changed_parameters(self) -> None:
        """Validate the parameters only if one has changed: that takes longer than a small batch of `partial_fit`."""
        values = tuple(map(vars(self).get, self._parameter_constraints))
        if not (self._valid and all(map(is_, values, self._valid))):
            self._validate_params()
            self._valid = values

    def _check_unchanged(self, net: Network, layers: tuple[int, ...]) -> None:
        precision = net._blueprint.precision
        has = net.layers, self._activation, net.scaling is not None, precision
        asked = layers, self.activation, bool(self.standardize), self.precision.replace("auto", precision)
        if asked != has:
            for name, old, new in zip(("layers", "activation", "standardize", "precision"), has, asked, strict=True):
                if old != new:
                    raise ValueError(f"the fitted network has {name} {old!r}, so it cannot carry on with {new!r}")

    def _follow(self, running: Running, net: Network, rows: EncodedRows, y: Any) -> bool:
        """Update the running scaling with these rows, and say whether it changed."""
        x_moments = running.x.merged(rows.column_moments())
        y_moments = self._target_moments(y, rows.sample_weight)
        y_moments = running.y and y_moments and running.y.merged(y_moments)
        old, new = net.scaling, x_moments.stage()
        assert old is not None
        if moved := self._rescale_targets(y_moments) or has_moved(old[0], new[0], 1 / old[1], 1 / new[1]):
            self._raw.rescale(new, self._objective()[1])
            if net.attachments:  # so someone holds `network_`, and may save it
                saving.attach(net, self)
        running.note(x_moments, y_moments, moved)
        return moved

    def _checked(self, X: Any, y: Any, first: bool) -> tuple[Any, Any]:
        plain_y = type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "fiu"
        if not first and plain_y and self._is_plain(X) and len(X) == len(y) and all_finite(X) and all_finite(y):
            return X, y
        numeric = is_regressor(self)
        X, y = validate_data(
            self, X, y, accept_sparse="csr", multi_output=True, y_numeric=numeric, dtype=_DTYPES, reset=first
        )
        return X, column_or_1d(y, warn=True) if y.ndim == 2 and y.shape[1] == 1 else y

    def _is_plain(self, X: Any) -> bool:
        """Whether scikit-learn's validation, which takes longer than a small batch, would only look for NaN."""
        if type(X) is not np.ndarray or hasattr(self, "feature_names_in_"):
            return False
        return X.ndim == 2 and X.dtype.char in "fd" and X.shape[1] == self.n_features_in_ and len(X) > 0

    def _start(self, rows: EncodedRows, y: Any, layers: tuple[int, ...], incremental: bool) -> None:
        """Make the network, with the initial weights that scikit-learn draws from the same `random_state`."""
        random, weights, biases = check_random_state(self.random_state), [], []
        for n_in, n_out in pairwise(layers):
            bound = math.sqrt((2 if self.activation == "logistic" else 6) / (n_in + n_out))
            weights.append(random.uniform(-bound, bound, (n_in, n_out)).T)
            biases.append(random.uniform(-bound, bound, n_out))
        seed, self._split_seed = map(int, random.randint(2**31 - 1, size=2))
        natural = "float32" if rows.X.dtype == np.float32 else "float64"
        precision = natural if self.precision == "auto" else self.precision
        (cost, last), activation = self._objective(), self.activation.replace("logistic", "sigmoid")
        net = Network(layers, activation, cost, None, self.device, precision, seed=seed, autotune=self.autotune)
        net.set_parameters(weights, biases)
        self._running = None
        if self.standardize:
            net.scaling = (moments := rows.column_moments()).stage()
            if incremental:
                self._running = Running(moments, self._target_moments(y, rows.sample_weight), len(rows.y))
        self._dtype = np.dtype("float64" if precision == "float64" else natural)
        self._raw, self._monitor = RawView(net, last, self._dtype), None
        self._activation, self._device, self._seen = self.activation, self.device, np.zeros(2)
        self.n_layers_, self.n_iter_, self.t_ = len(layers), 0, 0
        for name in ("loss_", "loss_curve_", "best_loss_", "validation_scores_", "best_validation_score_"):
            self.__dict__.pop(name, None)

    def _descend(self, net: Network, rows: EncodedRows, incremental: bool) -> None:
        held_out = None
        if self.early_stopping:
            rows, held_out = self._split(rows)
        count = rows.X.shape[0]
        if self.batch_size != "auto" and self.batch_size > count:
            warnings.warn("Got `batch_size` larger than sample size. It is going to be clipped", stacklevel=2)
        if self._monitor is None:
            self._monitor, self.loss_curve_ = Monitor(), []
            self.best_loss_ = self.validation_scores_ = self.best_validation_score_ = None
        monitor, self.n_iter_ = self._monitor, 0
        if not incremental:
            monitor.factor = 1.0
        batch = min(count, _AUTO_BATCH if self.batch_size == "auto" else self.batch_size)
        batch_weight = batch * (1 if rows.sample_weight is None else rows.sample_weight.mean())
        try:
            history = net.fit(
                rows.X,
                rows.y,
                1 if incremental else self.max_iter,
                batch,
                make_optimizer(
                    self.solver,
                    self.learning_rate_init,
                    self.momentum,
                    self.nesterovs_momentum,
                    (self.beta_1, self.beta_2),
                    self.epsilon,
                ),
                self.alpha,
                self.shuffle,
                rows.sample_weight,
                held_out and (held_out.X, held_out.y, held_out.weight),
                dropout=self.dropout,
                class_weight=rows.class_weight,
                mean_weight=self._mean_class_weight(rows),
                per_batch=True,
                schedule=monitor if self.solver == "sgd" and self.learning_rate != "constant" else None,
                callbacks=Listener(
                    lambda net, history: monitor.after_epoch(self, net, history, rows, batch_weight),
                    lambda: 1 if self._loss_needs_weights() else monitor.epochs_ahead(self),
                ),
            )
        finally:  # scikit-learn swallows Ctrl-C, so that a grid search cannot be stopped. Here it reaches the caller.
            if held_out and monitor.best:
                net.set_parameters(*monitor.best)
        if not (incremental or history.stopped or monitor.score_has_settled(self)):
            message = f"Maximum iterations ({self.max_iter}) reached and the optimization hasn't converged yet."
            warnings.warn(f"Stochastic Optimizer: {message}", ConvergenceWarning, stacklevel=2)

    def _mean_class_weight(self, rows: EncodedRows) -> float | None:
        """The mean over all rows so far. A batch's own mean would undo most of the weight of a rare class."""
        if rows.class_weight is None:
            return None
        by_class = rows.class_weight[rows.y]
        counted = (by_class > 0) * (1.0 if rows.sample_weight is None else rows.sample_weight)
        self._seen = self._seen + np.array([by_class @ counted, counted.sum()])
        return float(self._seen[0] / self._seen[1]) if self._seen[1] else None

    def _split(self, rows: EncodedRows) -> tuple[EncodedRows, EncodedRows]:
        """The same rows are held out at each warm start, so that none was ever trained on."""
        count = rows.X.shape[0]
        strata = self._strata(rows.y, math.ceil(self.validation_fraction * count))
        kept, held_out = train_test_split(
            np.arange(count), test_size=self.validation_fraction, random_state=self._split_seed, stratify=strata
        )
        if len(held_out) < 2:
            raise ValueError(
                "The validation set is too small. Increase 'validation_fraction' or the size of your dataset."
            )
        return rows.take(kept), rows.take(held_out)

    def _minimise(self, net: Network, rows: EncodedRows) -> None:
        optimizer, weight = LBFGS(gradient_tol=self.tol, max_evaluations=self.max_fun), rows.weight
        report = (lambda _, h: print(f"Iteration {len(h.cost)}, loss = {h.cost[-1]:.8f}")) if self.verbose else None
        history = net.fit(
            rows.X,
            rows.y,
            self.max_iter,
            None,
            optimizer,
            self.alpha,
            False,
            weight,
            dropout=self.dropout,
            callbacks=report,
        )
        cost = net.evaluate(rows.X, rows.y, self.alpha, weight).cost
        self.n_iter_, self.loss_ = (
            len(history.cost),
            self._loss(cost, net, len(rows.y) if weight is None else weight.sum()),
        )
        if history.stopped != "converged":
            message = f"lbfgs failed to converge after {self.n_iter_} iteration(s): {_LBFGS_FAILURES[history.stopped]}"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)

    # The fitted model

    def __sklearn_is_fitted__(self) -> bool:
        return "_raw" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _view(self) -> RawView:
        if "_raw" not in vars(self):
            check_is_fitted(self)
        return self._raw

    @property
    def network_(self) -> Network:
        """The network itself. It takes raw inputs; a regressor's gives standardised targets.

        It carries the columns' names, the labels and the units, so its `save` is the estimator's.
        """
        return saving.attach(self._view().network_to_train(), self)

    @property
    def coefs_(self) -> list[HostArray]:
        """Each layer's weights (n_in, n_out), for raw inputs and targets."""
        return self._view().layers()[0]

    @coefs_.setter
    def coefs_(self, arrays: Any) -> None:
        self._view().replace(0, arrays)

    @property
    def intercepts_(self) -> list[HostArray]:
        """Each layer's biases, for raw inputs and targets."""
        return self._view().layers()[1]

    @intercepts_.setter
    def intercepts_(self, arrays: Any) -> None:
        self._view().replace(1, arrays)

    def _forward(self, X: Any) -> tuple[HostArray, np.dtype[Any]]:
        """The network's outputs, and the type that results should have."""
        net = self._view().network()
        if not self._is_plain(X):
            lenient = {"ensure_all_finite": False, "ensure_min_samples": 0}
            X = validate_data(self, X, accept_sparse="csr", dtype=_DTYPES, reset=False, **lenient)
        try:
            return net.predict(X), np.promote_types(X.dtype, self._dtype)
        except ValueError as error:
            found = error
        assert_all_finite(X, estimator_name=type(self).__name__, input_name="X")  # for scikit-learn's own message
        raise found

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a model file, which `gpubp.Predictor.load` and the command line answer from as `predict` does."""
        saving.attach(self._view().network(), self).save(path)

    def to_onnx(self, path: str | os.PathLike[str] | None = None, **settings: Any) -> Any:
        """`gpubp.to_onnx` of this estimator, scaling included."""
        return export.to_onnx(self, path, **settings)

    def to_torch(self) -> Any:
        """`gpubp.to_torch` of this estimator, scaling included."""
        return export.to_torch(self)


def _checked_weights(sample_weight: Any, rows: int) -> HostArray:
    """A float64 weight for each row, from an array or one number. The messages are scikit-learn's."""
    weight: HostArray
    if isinstance(sample_weight, Number):
        weight = np.full(rows, sample_weight, np.float64)
    else:
        weight = check_array(sample_weight, ensure_2d=False, dtype=np.float64, order="C", input_name="sample_weight")
    if weight.ndim != 1:
        raise ValueError(
            f"Sample weights must be 1D array or scalar, got {weight.ndim}D array. "
            f"Expected either a scalar value or a 1D array of length {rows}."
        )
    if len(weight) != rows:
        raise ValueError(f"sample_weight.shape == {weight.shape}, expected {(rows,)}!")
    if not weight.any():
        raise ValueError("Sample weights must contain at least one non-zero number.")
    check_non_negative(weight, "`sample_weight`")
    return weight
