"""The network that users train."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpubp import devices, evaluation, inputs, model_file, targets, training
from gpubp.activations import Activation
from gpubp.arguments import non_negative, one_of, positive, whole
from gpubp.blueprint import Blueprint
from gpubp.costs import Cost
from gpubp.errors import DivergenceError
from gpubp.history import History
from gpubp.optimizers import Adam, Optimizer
from gpubp.results import Evaluation, Gradients
from gpubp.state import State
from gpubp_kernels.array_engine import trace_rows
from gpubp_kernels.backend import Array, HostArray, namespace
from gpubp_kernels.contract import Data, NonFiniteInputError

_DEFAULT_OPTIMIZER = Adam()


class Network:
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
        self._lock = threading.RLock()
        state = State(blueprint, [blueprint.initial_parameters()], 0, training.Progress(), None, {})
        self._start(state, device, engine, threads)

    def _start(self, state: State, device: str, engine: str, threads: int | None) -> None:
        """Take up `state` on a new engine. If that fails, nothing has changed."""
        threads = None if threads is None else whole("threads", threads)
        engine, device = one_of("engine", engine, devices.ENGINES), devices.resolve(device)
        runner = devices.make_engine(state.blueprint.architecture, device, engine, threads)
        runner.reset_moments(len(state.slots) - 1)
        for slot, flat in enumerate(state.slots):
            runner.write(slot, flat)
        runner.steps = state.steps
        self._blueprint, self._progress, self._scaling = state.blueprint, replace(state.progress, pace=0), state.scaling
        self._engine, self._device, self._engine_name, self._threads = runner, device, engine, threads
        self._dtype, self._gpu = runner.architecture.dtype, device != "cpu"
        self.attachments: dict[str, model_file.Contents] = state.attachments

    def _state(self) -> State:
        with self._lock:
            slots = [self._engine.read(slot) for slot in range(max(1, len(self._progress.optimizer)))]
            progress = replace(self._progress)
            return State(self._blueprint, slots, self._engine.steps, progress, self._scaling, self.attachments)

    # Training and inference

    def fit(
        self,
        X: Any,
        y: Any,
        epochs: int = 10,
        batch_size: int | None = 128,
        optimizer: Optimizer = _DEFAULT_OPTIMIZER,
        l2: float = 0.0,
        shuffle: bool = True,
        sample_weight: Any = None,
        validation: tuple[Any, Any] | None = None,
        *,
        total_rows: float | None = None,
        dropout: float | Sequence[float] = 0.0,
        clip_norm: float | None = None,
    ) -> History:
        """Train for `epochs` more epochs. `batch_size=None` is the full batch.

        The penalty is `l2 / (2 M)` times the sum of squared weights, where M is the number of rows or the sum of
        `sample_weight`. If X is only part of the training set, `total_rows` gives M.
        """
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be one such as gpubp.Adam(lr=1e-3), not {optimizer!r}")
        epochs, l2 = whole("epochs", epochs, 0), non_negative("l2", l2)
        n_hidden = len(self.layers) - 2
        rates = dropout if isinstance(dropout, Iterable) else [dropout] * n_hidden if dropout else ()
        rates = tuple(non_negative("dropout", rate, below=1) for rate in rates)
        if len(rates) not in (0, n_hidden):
            raise ValueError(f"there are {n_hidden} hidden layers, but {len(rates)} dropout rates")
        with self._lock:
            data = self._place(self._data(X, y, sample_weight))
            if validation is not None:
                X_val, y_val = validation
                held_out = self._place(self._data(X_val, y_val, None, "validation "), "validation X")
            if data.weight is not None and not data.weight.all():
                data = self._place(data.rows(namespace(data.weight).flatnonzero(data.weight)))
            rows, m = data.x.shape[0], evaluation.total_weight(data)
            recipe = training.Recipe(
                optimizer,
                rows if batch_size is None else min(whole("batch_size", batch_size), rows),
                bool(shuffle),
                self._blueprint.key,
                m / rows,
                l2 / (m if total_rows is None else positive("total_rows", total_rows)),
                rates,
                0.0 if clip_norm is None else positive("clip_norm", clip_norm),
            )
            training.adopt(self._engine, self._progress, optimizer)
            history = History()
            for _ in range(epochs):
                history.cost.append(training.run_epoch(self._engine, self._progress, data, recipe))
                if validation is not None:
                    history.validation_cost.append(evaluation.evaluate(self._engine, held_out, self.cost).cost)
            return history

    def predict(self, X: Any) -> Array:
        """a[L], of shape (rows, n_out)."""
        with self._lock:
            data = Data(self._features(X), None, None, 1.0, 0.0, self._scaling)
            if not data.x.shape[0]:
                return namespace(data.x).empty((0, self.layers[-1]), self._dtype)
            try:
                return self._engine.forward(data)[1]
            except NonFiniteInputError:
                inputs.refuse_non_finite(data, self._dtype)

    def evaluate(self, X: Any, y: Any, l2: float = 0.0, sample_weight: Any = None) -> Evaluation:
        """The cost, with the accuracy if the targets are classes and R^2 if they are not."""
        l2 = non_negative("l2", l2)
        with self._lock:
            data = self._data(X, y, sample_weight)
            try:
                result = evaluation.evaluate(self._engine, data, self.cost)
            except NonFiniteInputError:
                inputs.refuse_non_finite(data, self._dtype)
            return replace(result, cost=self._penalised(result.cost, l2 / evaluation.total_weight(data)))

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
            data = self._data(X, y, sample_weight)
            m = evaluation.total_weight(data)
            penalty = l2 / (m if total_rows is None else positive("total_rows", total_rows))
            try:
                cost, flat = self._engine.gradient(data, 1 / m)
            except NonFiniteInputError:
                inputs.refuse_non_finite(data, self._dtype)
            architecture = self._engine.architecture
            weights, biases = architecture.split(flat)
            if penalty:
                for dw, w in zip(weights, self.weights, strict=True):
                    dw += penalty * w
            rows = trace_rows(architecture, self._engine.read(0), data) if per_row else ()
            return Gradients(self._penalised(cost, penalty), weights, biases, *rows)

    def _features(self, X: Any, name: str = "X") -> Array:
        return inputs.features(X, self._blueprint.layers[0], self._dtype, self._gpu, name)

    def _data(self, X: Any, y: Any, sample_weight: Any, role: str = "") -> Data:
        x, blueprint = self._features(X, role + "X"), self._blueprint
        if not x.shape[0]:
            raise ValueError(f"{role}X has no rows")
        data = targets.with_targets(x, y, blueprint.cost, blueprint.layers[-1], self._dtype, self._gpu, role + "y")
        if sample_weight is not None:
            data = data._replace(weight=inputs.row_weights(sample_weight, x.shape[0], self._dtype))
            if not data.weight.any():
                raise ValueError("sample_weight is zero in every row")
        return data if self._scaling is None else data._replace(scaling=self._scaling)

    def _place(self, data: Data, name: str = "X") -> Data:
        try:
            return self._engine.place(data)
        except NonFiniteInputError:
            inputs.refuse_non_finite(data, self._dtype, name)

    def _penalised(self, cost: float, penalty: float) -> float:
        if penalty:
            cost += penalty / 2 * sum(float(np.square(w, dtype=np.float64).sum()) for w in self.weights)
        if not math.isfinite(cost):
            raise DivergenceError(
                f"the cost overflows {self._dtype}: the outputs or the targets are too large. Scale the inputs and "
                "targets to about 1, or use precision='float64'"
            )
        return cost

    # Parameters

    @property
    def weights(self) -> list[HostArray]:
        """Read-only copies, each (n_out, n_in)."""
        return self._parameters()[0]

    @property
    def biases(self) -> list[HostArray]:
        """Read-only copies, each (n_out,)."""
        return self._parameters()[1]

    def _parameters(self) -> tuple[list[HostArray], list[HostArray]]:
        with self._lock:
            flat = self._engine.read(0)
        flat.flags.writeable = False
        return self._engine.architecture.split(flat)

    def set_parameters(self, weights: Sequence[Any], biases: Sequence[Any]) -> None:
        """Replace the weights and biases. The optimizer's state stays."""
        architecture = self._engine.architecture
        flat = np.empty(architecture.n_parameters, self._dtype)
        for kind, views, values in zip(("weights", "biases"), architecture.split(flat), (weights, biases), strict=True):
            if len(values) != len(views):
                raise ValueError(f"{kind} must be a list of {len(views)} arrays, one for each layer, not {len(values)}")
            for layer, (view, value) in enumerate(zip(views, values, strict=True)):
                array = inputs.as_array(name := f"{kind}[{layer}]", value)
                if array.shape != view.shape:
                    raise ValueError(f"{name} must have shape {view.shape}, not {array.shape}")
                view[...] = inputs.finite_as(name, array, self._dtype)
        with self._lock:
            self._engine.write(0, flat)

    @property
    def scaling(self) -> HostArray | None:
        """The stored input stage, as rows (centre, factor): the first layer sees `(x - centre) * factor`."""
        return self._scaling

    @scaling.setter
    def scaling(self, value: Any) -> None:
        if value is not None:
            value = inputs.finite_as("scaling", inputs.as_array("scaling", value), np.dtype(np.float64)).copy()
            if value.shape != (2, self.layers[0]):
                raise ValueError(f"scaling must have shape (2, {self.layers[0]}), not {value.shape}")
            value.flags.writeable = False
        self._scaling = value

    # What the network is

    @property
    def layers(self) -> tuple[int, ...]:
        return self._blueprint.layers

    @property
    def activations(self) -> tuple[Activation, ...]:
        return self._blueprint.activations

    @property
    def output(self) -> Activation:
        return self._blueprint.output

    @property
    def cost(self) -> Cost:
        return self._blueprint.cost

    @property
    def device(self) -> str:
        """ "cpu" or "cuda:N"."""
        return self._device

    @property
    def precision(self) -> str:
        """The precision really in use on this device."""
        return self._engine.precision

    @property
    def engine(self) -> str:
        return self._engine_name

    def __repr__(self) -> str:
        hidden = list(self.activations)
        activation = hidden[0] if len(set(hidden)) == 1 else hidden
        return (
            f"Network({list(self.layers)}, activation={activation!r}, cost={self.cost!r}, output={self.output!r}, "
            f"device={self.device!r}, precision={self.precision!r}, engine={self.engine!r})"
        )

    # Moving and saving

    def to(self, device: str) -> Network:
        """Move the network and its optimizer state to `device`, and return it."""
        with self._lock:
            if devices.resolve(device) != self._device:
                self._start(self._state(), device, self._engine_name, self._threads)
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the network with its optimizer and random state. A file already at `path` is replaced atomically."""
        model_file.write(path, self._state().to_contents())

    def __reduce__(self) -> tuple[Any, ...]:
        device = "auto" if self._gpu else "cpu"  # so that it opens where there is no GPU
        return _revive, (self._state().to_contents(), device, self._engine_name, self._threads)


def _revive(
    contents: model_file.Contents, device: str, engine: str, threads: int | None, source: object = "the model"
) -> Network:
    try:
        state = State.from_contents(contents)
    except (ValueError, TypeError, LookupError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{source} is damaged: {problem}") from None
    net = Network.__new__(Network)
    net._lock = threading.RLock()
    net._start(state, device, engine, threads)
    return net


def load(
    path: str | os.PathLike[str], device: str = "auto", *, engine: str = "fused", threads: int | None = None
) -> Network:
    """Open a model that `Network.save` wrote, on any device."""
    return _revive(model_file.read(path), device, engine, threads, path)
