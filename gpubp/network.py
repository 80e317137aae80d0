"""The network that users train."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpubp import checkpoints, inputs, model_file, targets, weighting
from gpubp.activations import Activation
from gpubp.arguments import flag, non_negative, positive, whole
from gpubp.blueprint import Blueprint
from gpubp.costs import Cost
from gpubp.errors import DivergenceError
from gpubp.evaluation import Scorer, total_weight
from gpubp.history import History
from gpubp.lbfgs import LBFGS
from gpubp.model import Model
from gpubp.optimizers import Adam, Optimizer
from gpubp.results import Evaluation, Gradients
from gpubp.run import Callback, Run
from gpubp.scaling import scale_sparse, standardizing
from gpubp.schedules import Schedule, as_schedule
from gpubp.state import State
from gpubp.stopping import EarlyStopping
from gpubp.training import Progress, Recipe
from gpubp_kernels.array_engine import trace_rows
from gpubp_kernels.backend import Array, HostArray, is_sparse, namespace
from gpubp_kernels.contract import Data, NonFiniteInputError

_DEFAULT_OPTIMIZER = Adam()
_DEFAULT_EPOCHS = 10
_FLOAT64 = np.dtype(np.float64)


class Network(Model):
    """A feed-forward network.

    layers      the widths, from the input to the output
    activation  a name or an `Activation`, for all hidden layers or in a list with one for each
    cost        a name or a `Cost`
    output      the last layer's activation; None takes the cost's default
    device      "cpu", "cuda", "cuda:N", or "auto" for a working GPU and else the CPU
    precision   "float32" or "float64"; "tf32" and "bf16" use tensor cores, and mean float32 on a CPU
    engine      "fused", or "array" for the four equations in plain NumPy or CuPy
    seed        fixes the initial weights, the row order and the dropout masks; None draws one
    threads     the most CPU threads to use; None follows the process's affinity and OMP_NUM_THREADS

    `attachments` is a dict of named `model_file.Contents` (JSON data and arrays) that is saved with the network.
    """

    def __init__(
        self,
        layers: Iterable[int],
        activation: str | Activation | Sequence[str | Activation] = "relu",
        cost: str | Cost = "log_likelihood",
        output: str | Activation | None = None,
        device: str = "auto",
        precision: str = "float32",
        engine: str = "fused",
        seed: int | None = 0,
        *,
        threads: int | None = None,
    ) -> None:
        blueprint = Blueprint.checked(layers, activation, cost, output, precision, seed)
        state = State(blueprint, [blueprint.initial_parameters()], 0, Progress(), None, {})
        super().__init__(state, device, engine, threads)

    def fit(
        self,
        X: Any,
        y: Any,
        epochs: int | None = None,
        batch_size: int | None = 128,
        optimizer: Optimizer | LBFGS = _DEFAULT_OPTIMIZER,
        l2: float = 0.0,
        shuffle: bool = True,
        sample_weight: Any = None,
        validation: Sequence[Any] | None = None,
        *,
        dropout: float | Sequence[float] = 0.0,
        clip_norm: float | None = None,
        class_weight: Any = None,
        label_smoothing: float = 0.0,
        schedule: Schedule | Callable[[int], float] | None = None,
        early_stopping: EarlyStopping | None = None,
        callbacks: Callback | Iterable[Callback] | None = None,
        progress: bool = False,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        resume: bool = False,
        total_rows: float | None = None,
        mean_weight: float | None = None,
        per_batch: bool = False,
    ) -> History:
        """Train for `epochs` more epochs: by default 10, or as many as a resumed run planned.

        batch_size        None is the full batch
        l2                adds l2 / (2 M) times the squared weights, M being the number of rows or their total weight
        validation        (X, y) or (X, y, sample_weight), scored after each epoch
        dropout           a rate for all hidden layers, or a list with one for each
        clip_norm         the largest norm of a step's whole gradient
        class_weight      "balanced", a dict by class index, or one weight for each class; multiplies `sample_weight`
        label_smoothing   the share of each training target that is spread evenly
        schedule          a factor on the optimizer's `lr`: Cosine, Step, Warmup, OnPlateau or a function of the step
        callbacks         functions of (network, history), called after each epoch; one that returns True ends the run
        progress          draws a bar on standard error
        checkpoint        a model file that is kept up to date with the run, and written when it ends
        checkpoint_every  epochs between writes; None writes after each, unless that would take over 5% of the time
        resume            takes the network's state and the run's from `checkpoint`, if that exists, and carries on
        total_rows        M, if X is only part of the training set
        mean_weight       the whole training set's mean row weight, likewise
        per_batch         divides `l2` and `sample_weight` by each batch's own size or weight, as scikit-learn does
        """
        if Optimizer not in type(optimizer).__mro__:  # isinstance takes five times as long, on an abstract class
            _check_lbfgs(optimizer, dropout=dropout, clip_norm=clip_norm, schedule=schedule)
        l2 = non_negative("l2", l2)
        batch = inputs.MAX_ROWS if batch_size is None else whole("batch_size", batch_size)
        if shuffle is not True or per_batch is not False:
            shuffle, per_batch = flag("shuffle", shuffle), flag("per_batch", per_batch)
        rates = () if type(dropout) is float and not dropout else self._dropout_rates(dropout)
        clip = 0.0 if clip_norm is None else positive("clip_norm", clip_norm)
        with self._lock:
            earlier, scaling, planned = None, self._scaling, _DEFAULT_EPOCHS
            if resume and (earlier := self._read_checkpoint(checkpoint)):
                scaling, planned = earlier.state.scaling, earlier.epochs
            epochs = planned if epochs is None else whole("epochs", epochs, 0)

            given = self._data(X, y, scaling)
            weight = shares = None if sample_weight is None else weighting.sample_weights(sample_weight, len(given.y))
            if class_weight is not None:
                weight = weighting.with_class_weights(weight, class_weight, given, self.cost, self.layers[-1])
            if label_smoothing:
                amount = non_negative("label_smoothing", label_smoothing, below=1)
                given = targets.smoothed(given, amount, self.cost, self.layers[-1])
            if weight is not None and not weight.all():  # rows of weight 0 are checked, then dropped
                self._place(given)
                if not len(kept := np.flatnonzero(weight)) and total_rows is not None:
                    return History()
                given, weight, shares = given.rows(kept), weight[kept], None if shares is None else shares[kept]
            rows = len(given.y)
            given, m = (given, rows) if weight is None else weighting.attach(given, weight, self._dtype)

            run = Run(self, self._place(given), epochs)
            if validation is not None:
                run.with_validation(self._held_out(validation, scaling))
            if early_stopping is not None:
                run.with_early_stopping(early_stopping)
            if schedule is not None:
                run.with_schedule(as_schedule(schedule))
            if callbacks is not None:
                run.with_callbacks(callbacks)
            if progress:
                run.with_progress_bar()
            if checkpoint is not None:
                run.with_checkpoints(checkpoints.Writer(checkpoint, checkpoint_every))

            penalty = l2 / (m if total_rows is None else positive("total_rows", total_rows))
            shares = shares if per_batch else None
            if mean_weight is None:
                mean_weight = m / (rows if shares is None else float(shares.sum()))
            else:
                mean_weight = positive("mean_weight", mean_weight)
            if earlier:
                run.resume(earlier)
            if type(optimizer) is LBFGS:
                return run.minimise(optimizer, penalty)
            boost, penalty = m / rows / mean_weight, l2 / mean_weight if per_batch else penalty
            batch, key = batch if batch < rows else rows, self._blueprint.key
            return run.descend(Recipe(optimizer, batch, shuffle, key, boost, penalty, per_batch, shares, rates, clip))  # type: ignore[arg-type]

    def predict(self, X: Any) -> Array:
        """a[L], of shape (rows, n_out)."""
        with self._lock:
            x, scaling = self._features(X, self._scaling, "X")
            if not x.shape[0]:
                return namespace(x).empty((0, self.layers[-1]), self._dtype)
            data = Data(x, None, None, 1.0, 0.0, scaling)
            try:
                return self._engine.forward(data)[1]
            except NonFiniteInputError:
                inputs.refuse_non_finite(data, self._dtype)

    def evaluate(self, X: Any, y: Any, l2: float = 0.0, sample_weight: Any = None) -> Evaluation:
        """The cost, with the accuracy if the targets are classes and R^2 for regression."""
        l2 = non_negative("l2", l2)
        with self._lock:
            data, m = self._weighted(self._data(X, y, self._scaling), sample_weight)
            try:
                result = Scorer(data, self.cost)(self._engine)
            except NonFiniteInputError:
                inputs.refuse_non_finite(data, self._dtype)
            return Evaluation(self._penalised(result.cost, l2 / m), result.accuracy, result.r2)

    def gradients(
        self,
        X: Any,
        y: Any,
        l2: float = 0.0,
        sample_weight: Any = None,
        *,
        per_row: bool = False,
        total_rows: float | None = None,
    ) -> Gradients:
        """The cost and its gradient. `per_row` adds the activations, and each row's own deltas and dC_x/dx."""
        l2 = non_negative("l2", l2)
        with self._lock:
            X = X.toarray() if per_row and is_sparse(X) else X  # as dense as dC_x/dx will be
            data, m = self._weighted(self._data(X, y, self._scaling), sample_weight)
            penalty = l2 / (m if total_rows is None else positive("total_rows", total_rows))
            try:
                cost, flat = self._engine.gradient(data, 1 / total_weight(data))
            except NonFiniteInputError:
                inputs.refuse_non_finite(data, self._dtype)
            architecture = self._engine.architecture
            weights, biases = architecture.split(flat)
            if penalty:
                for dw, w in zip(weights, self.weights, strict=True):
                    dw += penalty * w
            rows = trace_rows(architecture, self._engine.read(0), data) if per_row else ()
            return Gradients(self._penalised(cost, penalty), weights, biases, *rows)

    def standardize(self, X: Any, sample_weight: Any = None) -> None:
        """Set `scaling` so that the columns of X reach the first layer at a size of about 1.

        Columns that are mostly zero are not centred, so sparse input stays sparse.
        """
        x = inputs.features(X, self.layers[0], _FLOAT64, self._gpu)
        weight = None if sample_weight is None else weighting.sample_weights(sample_weight, x.shape[0])
        if not x.shape[0] or (weight is not None and not weight.any()):
            raise ValueError("X has no rows to take statistics from")
        scaling = standardizing(x, weight)
        for column in np.flatnonzero(~np.isfinite(scaling).all(axis=0))[:1]:
            raise ValueError(f"column {column} of X has NaN, infinity or values too large to square")
        self.scaling = scaling

    # Users' arguments, checked

    def _features(self, X: Any, scaling: HostArray | None, name: str) -> tuple[Array, HostArray | None]:
        """`Data.x` and `Data.scaling`. Engines scale dense rows as they read them; sparse ones are scaled here."""
        if scaling is not None and type(X) is not np.ndarray and is_sparse(X):
            x = inputs.features(X, self._blueprint.layers[0], _FLOAT64, self._gpu, name)
            return scale_sparse(x, scaling, self._dtype), None
        return inputs.features(X, self._blueprint.layers[0], self._dtype, self._gpu, name), scaling

    def _data(self, X: Any, y: Any, scaling: HostArray | None, x_name: str = "X", y_name: str = "y") -> Data:
        (x, scaling), blueprint = self._features(X, scaling, x_name), self._blueprint
        if not x.shape[0]:
            raise ValueError(f"{x_name} has no rows")
        return targets.with_targets(x, scaling, y, blueprint.cost, blueprint.layers[-1], self._dtype, self._gpu, y_name)

    def _weighted(self, data: Data, sample_weight: Any) -> tuple[Data, float]:
        """`data` with its weights, and M."""
        if sample_weight is None:
            return data, len(data.y)
        return weighting.attach(data, weighting.sample_weights(sample_weight, len(data.y)), self._dtype)

    def _held_out(self, validation: Sequence[Any], scaling: HostArray | None) -> Data:
        if not isinstance(validation, tuple | list) or len(validation) not in (2, 3):
            raise TypeError("validation must be (X_val, y_val) or (X_val, y_val, sample_weight)")
        X, y, sample_weight = (*validation, None)[:3]
        data = self._data(X, y, scaling, "validation X", "validation y")
        return self._place(self._weighted(data, sample_weight)[0], "validation X")

    def _place(self, data: Data, name: str = "X") -> Data:
        try:
            return self._engine.place(data)
        except NonFiniteInputError:
            inputs.refuse_non_finite(data, self._dtype, name)

    def _dropout_rates(self, dropout: float | Sequence[float]) -> tuple[float, ...]:
        n_hidden = len(self._blueprint.activations)
        if type(dropout) is not float and isinstance(dropout, Iterable):
            rates = tuple(non_negative("dropout", rate, below=1) for rate in dropout)
        else:
            rates = (non_negative("dropout", dropout, below=1),) * n_hidden
        if len(rates) != n_hidden:
            raise ValueError(f"there are {n_hidden} hidden layers, but {len(rates)} dropout rates")
        return rates if any(rates) else ()

    def _read_checkpoint(self, path: str | os.PathLike[str] | None) -> checkpoints.Checkpoint | None:
        if path is None:
            raise ValueError("resume=True needs checkpoint=, the file to resume from")
        if not os.path.exists(path):
            return None
        earlier = checkpoints.read(path)
        theirs, ours = replace(earlier.state.blueprint, seed=self.seed).describe(), self._blueprint.describe()
        for name in ours:
            if theirs[name] != ours[name]:
                raise ValueError(f"{path} is of another network, with {name} {theirs[name]}, not {ours[name]}")
        return earlier

    def _penalised(self, cost: float, penalty: float) -> float:
        if penalty:
            cost += penalty / 2 * sum(float(np.square(w, dtype=np.float64).sum()) for w in self.weights)
        if not math.isfinite(cost):
            raise DivergenceError(
                f"the cost overflows {self._dtype}: the outputs or the targets are too large. Scale the inputs and "
                "targets to about 1, or use precision='float64'"
            )
        return cost


def _check_lbfgs(optimizer: object, **for_steps: Any) -> None:
    if type(optimizer) is not LBFGS:
        raise TypeError(f"optimizer must be one such as gpubp.Adam(lr=1e-3), not {optimizer!r}")
    for name, value in for_steps.items():
        if np.any(value):
            raise ValueError(f"L-BFGS finds its own steps along exact gradients, so it cannot use {name}")


def load(
    path: str | os.PathLike[str], device: str = "auto", *, engine: str = "fused", threads: int | None = None
) -> Network:
    """Open a model file or a checkpoint, on any device."""
    return Network._from_contents(model_file.read(path), path, device, engine, threads)
