"""The network that users train."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from gpubp import model_file
from gpubp.activations import Activation
from gpubp.arguments import non_negative, positive, whole
from gpubp.blueprint import Blueprint
from gpubp.costs import Cost
from gpubp.data import fingerprint, inputs, weighting
from gpubp.data.inputs import all_finite
from gpubp.data.loader import RowLoader
from gpubp.data.scaling import Moments
from gpubp.data.sources import ArraySource, ChunkSource, piece_rows, source_of
from gpubp.errors import DivergenceError, OutputOverflowError
from gpubp.history import History
from gpubp.layers import Layer
from gpubp.model import Model
from gpubp.optimizers import LBFGS, Adam, Optimizer
from gpubp.results import Evaluation, Gradients
from gpubp.schedules import Schedule
from gpubp.state import ModelState
from gpubp.stopping import EarlyStopping
from gpubp.training.checkpoints import CheckpointWriter, to_resume
from gpubp.training.distributed import Ranks
from gpubp.training.epoch_settings import Callback, EpochSettings
from gpubp.training.identity import RunIdentity
from gpubp.training.lbfgs import refuse_step_settings
from gpubp.training.loop import Progress
from gpubp.training.metrics import Scorer
from gpubp.training.objective import Objective, StepSettings, add_penalty_gradient, penalty_cost
from gpubp.training.prepared import PreparedTrainer
from gpubp.training.run import TrainingRun
from gpubp_kernels.array_engine import trace_rows
from gpubp_kernels.backend import Array, HostArray, is_sparse, namespace
from gpubp_kernels.contract import Data, NonFiniteInputError

_DEFAULT_OPTIMIZER = Adam()
_DEFAULT_EPOCHS = 10
_FEW_ROWS = 256  # `predict` takes so many at once without working out how many it could
_FEW_VALUES = 8192  # copying so many into a prepared predictor's buffer is quicker than setting up a call
_ALONE = nullcontext()  # in place of a process group
_FLOAT64 = np.dtype(np.float64)


class Network(Model):
    """A feed-forward network.

    layers      the widths, from the input to the output; `Residual` and `LayerNorm` may stand among them
    activation  a name or an `Activation`, for all hidden layers or in a list with one for each
    cost        a name or a `Cost`
    output      the last layer's activation; None takes the cost's default
    device      "cpu", "cuda", "cuda:N", or "auto" for a working GPU and else the CPU
    precision   "float32" or "float64"; "tf32" and "bf16" use tensor cores, and mean float32 on a CPU
    engine      "fused", or "array" for the four equations in plain NumPy or CuPy
    seed        fixes the initial weights, the row order and the dropout masks; None draws one
    threads     the most CPU threads to use; None follows the process's affinity and OMP_NUM_THREADS
    autotune    on a GPU, times the kernels that could do the work, and takes the fastest

    `attachments` is a dict of named `model_file.Contents` (JSON data and arrays) that is saved with the network.
    """

    _predictor_form: object = None  # the shape and dtype of X that `_predictor` takes

    def __init__(
        self,
        layers: Iterable[int | Layer],
        activation: str | Activation | Sequence[str | Activation] = "relu",
        cost: str | Cost = "log_likelihood",
        output: str | Activation | None = None,
        device: str = "auto",
        precision: str = "float32",
        engine: str = "fused",
        seed: int | None = 0,
        *,
        threads: int | None = None,
        autotune: bool = False,
    ) -> None:
        blueprint = Blueprint.checked(layers, activation, cost, output, precision, seed)
        state = ModelState(blueprint, [blueprint.initial_parameters()], 0, Progress(), None, {})
        super().__init__(state, device, engine, threads, autotune)
        self._any_seed = seed is None

    def fit(
        self,
        X: Any,
        y: Any = None,
        epochs: int | None = None,
        batch_size: int | None = 128,
        optimizer: Optimizer | LBFGS | None = None,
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
        comm: Any = None,
    ) -> History:
        """Train for `epochs` more epochs: by default 10, or as many as a resumed run planned.

        X, y              arrays, which may be memory maps; or X alone, a source of (X, y[, sample_weight]) chunks
        batch_size        None is the full batch
        optimizer         None keeps the network's last one, and is Adam() at first
        l2                adds l2 / (2 M) times the squared weights, M being the number of rows or their total weight
        validation        (X, y) or (X, y, sample_weight), scored after each epoch
        dropout           a dropout rate for all hidden layers, or a list with one for each
        clip_norm         the largest norm of a step's whole gradient
        class_weight      "balanced", a dict by class index, or one weight for each class; multiplies `sample_weight`
        label_smoothing   the share of each training target that is spread evenly
        schedule          a factor on the learning rate: Cosine, Step, Warmup, OnPlateau or a function of the step.
                          It counts from the first call that uses it, and carries on while calls pass an equal one
        callbacks         functions of (network, history), called after each epoch; one that returns True ends the run
        progress          draws a bar on standard error
        checkpoint        a model file that is kept up to date with the run, and written when it ends
        checkpoint_every  epochs between writes; None writes after each, unless that would take over 5% of the time
        resume            takes the network's state and the run's from `checkpoint`, if that exists, and carries on.
                          A checkpoint of other data or settings is refused
        total_rows        M, if X is only part of the training set
        mean_weight       the whole training set's mean row weight, likewise
        per_batch         divides `l2` and `sample_weight` by each batch's own size or weight, as scikit-learn does
        comm              an mpi4py communicator whose ranks all make this call, and share each batch among them
        """
        arguments = None  # unless this is one plain epoch on NumPy arrays, which a prepared trainer can repeat
        if (
            (sample_weight is None and class_weight is None and validation is None and schedule is None)
            and (early_stopping is None and callbacks is None and checkpoint is None and comm is None)
            and (type(X) is np.ndarray and type(y) is np.ndarray and type(dropout) is float)
            and (type(epochs) is int and epochs == 1 and not (progress or resume))
        ):
            with self._lock:
                arguments = (  # with their types, as True and 1.0 equal 1 but are refused where 1 is accepted
                    type(batch_size), batch_size, type(l2), l2, type(shuffle), shuffle, type(clip_norm), clip_norm,
                    type(label_smoothing), label_smoothing, type(per_batch), per_batch,
                    type(total_rows), total_rows, type(mean_weight), mean_weight,
                    dropout, (self._progress.kept or _DEFAULT_OPTIMIZER) if optimizer is None else optimizer,
                )  # fmt: skip
                trainer = self._trainer
                if trainer and trainer.arguments == arguments and (history := trainer.fit(X, y, self._scaling)):
                    return history

        with self._lock, _ALONE if comm is None else self._in_process_group(comm) as group:
            blueprint, scaling, planned = self._blueprint, self._scaling, _DEFAULT_EPOCHS
            per_step = StepSettings(batch_size, shuffle, l2, per_batch, dropout, clip_norm, len(blueprint.activations))
            rank_0 = not group or group.rank == 0
            writer = CheckpointWriter(checkpoint, checkpoint_every) if checkpoint is not None and rank_0 else None
            if earlier := to_resume(checkpoint, blueprint, group) if resume else None:
                blueprint, scaling, planned = earlier.state.blueprint, earlier.state.scaling, earlier.epochs
            optimizer = _chosen(optimizer, earlier.state.progress if earlier else self._progress)
            if isinstance(optimizer, LBFGS):
                refuse_step_settings(dropout=per_step.dropout, clip_norm=clip_norm, schedule=schedule)

            source = source_of(X, y, sample_weight, blueprint, scaling, self._gpu and not group)
            data = fingerprint.follow(source) if writer else {}
            rows = RowLoader(source, self._engine, group, class_weight, label_smoothing).held()
            if not rows.totals.weight and total_rows is not None:  # a part of the training set may weigh nothing
                return History()
            objective = Objective(per_step, rows.require_weight().totals, total_rows, mean_weight)
            held_out = None if validation is None else self._held_out(validation, scaling, group)
            if writer and held_out:
                data |= fingerprint.follow(held_out.source)
            epochs = planned if epochs is None else whole("epochs", epochs, 0)
            per_epoch = EpochSettings(epochs, held_out, early_stopping, schedule, callbacks)

            identity = None
            if writer or group:
                terms = {"number of rows": rows.totals.rows, **per_epoch.describe(), "optimizer": repr(optimizer)}
                terms["label_smoothing"] = float(label_smoothing or 0)
                terms["class_weight"] = weighting.describe_class_weights(class_weight, rows.totals)
                identity = RunIdentity(terms | objective.describe(), data)
                if earlier and rank_0:
                    identity.require_resumable(earlier, checkpoint, rows, None if self._any_seed else self.seed)
                    if earlier.epochs <= len(earlier.history.cost) < epochs:  # a finished run is being extended
                        per_epoch.refuse_ended_schedule(earlier.state.progress, earlier.state.steps)
                if group:
                    identity.require_same(group, rows, epochs)

            if earlier:  # all is checked, so the network may now change
                self._restore(earlier.state)
            run = TrainingRun(
                self,
                self._current_engine,
                self._state,
                self._progress,
                rows,
                per_epoch,
                writer,
                identity,
                earlier,
                progress and rank_0,
            )
            if isinstance(optimizer, LBFGS):
                return run.minimise(optimizer, objective)
            if arguments and objective.batch == len(X) and X.dtype.kind in "fiub" and y.dtype.kind in "fiub":
                self._trainer = PreparedTrainer(arguments, X, y, rows, optimizer, objective, self._progress)
            return run.descend(optimizer, objective, self._pace)

    def _held_out(self, validation: Sequence[Any], scaling: HostArray | None, group: Ranks | None) -> RowLoader:
        if not isinstance(validation, tuple | list) or len(validation) not in (2, 3):
            raise TypeError("validation must be (X_val, y_val) or (X_val, y_val, sample_weight)")
        source = ArraySource(validation[0], self._blueprint, scaling, self._gpu and not group, "validation ")
        return RowLoader(source.with_targets(*validation[1:]), self._engine, group).require_weight().held()

    def predict(self, X: Any, *, out: Any = None) -> Array:
        """a[L], of shape (rows, n_out). `out` is an array of that shape to fill and return, such as a memory map.

        An output that is not finite raises a ValueError that names its row.
        """
        with self._lock:
            form = (X.shape, X.dtype) if type(X) is np.ndarray and out is None else None
            try:
                if (predictor := self._predictor) is None or form != self._predictor_form:
                    if not (form and self._is_small_request(X)):
                        return self._predict_in_pieces(X, out)
                    x = X if inputs.is_ready(X) else inputs.widened(X)
                    predictor = self._engine.predictor(Data(x, None, None, 1.0, 0.0, self._scaling))
                    self._predictor, self._predictor_form = predictor, form
                return a if all_finite(a := predictor(X)) else inputs.finite_outputs(a)
            except NonFiniteInputError:
                ArraySource(X, self._blueprint, self._scaling, self._gpu).refuse()

    def _is_small_request(self, X: HostArray) -> bool:
        """Whether X is a few valid rows, for which a prepared `Engine.predictor` is the quickest."""
        small = 0 < X.size <= _FEW_VALUES and X.ndim == 2 and len(X) <= _FEW_ROWS
        return small and X.shape[1] == self._blueprint.layers[0] and X.dtype.kind in "fiub"

    def _predict_in_pieces(self, X: Any, out: Any) -> Array:
        source = ArraySource(X, self._blueprint, self._scaling, self._gpu)
        count = source.count
        size = _FEW_ROWS if count <= _FEW_ROWS and out is None else piece_rows(source.x, self._blueprint, self._gpu)
        if out is None and 0 < count <= size:
            return inputs.finite_outputs(self._engine.forward(source.read())[1])
        shape, xp = (count, self.layers[-1]), namespace(source.x)
        if out is None:
            out = xp.empty(shape, self._dtype)
        elif not isinstance(out, xp.ndarray) or out.shape != shape or out.dtype.kind != "f":
            raise ValueError(f"out must be an array of floats of shape {shape}, on the same device as X")
        for span in inputs.spans(range(count), size):
            a = self._engine.forward(source.read(span))[1]
            out[span] = inputs.finite_outputs(inputs.contiguous(a, out.dtype), span.start)
        return out

    def evaluate(self, X: Any, y: Any = None, l2: float = 0.0, sample_weight: Any = None) -> Evaluation:
        """The cost, with the accuracy if the targets are classes and R^2 for regression. X is as for `fit`."""
        l2 = non_negative("l2", l2)
        with self._lock:
            rows = RowLoader(source_of(X, y, sample_weight, self._blueprint, self._scaling, self._gpu), self._engine)
            try:
                result = Scorer(rows.require_weight())()
            except NonFiniteInputError:
                rows.source.refuse()
            if not math.isfinite(result.cost + (result.r2 or 0)):
                self._name_overflow(rows.source)
            return Evaluation(self._penalised(result.cost, l2 / rows.totals.weight), result.accuracy, result.r2)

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
            source = ArraySource(X, self._blueprint, self._scaling, self._gpu).with_targets(y, sample_weight)
            rows, architecture = RowLoader(source, self._engine).require_weight(), self._engine.architecture
            penalty = l2 / (rows.totals.weight if total_rows is None else positive("total_rows", total_rows))
            try:
                cost, flat = rows.gradient()
            except NonFiniteInputError:
                source.refuse()
            if not math.isfinite(cost):
                self._name_overflow(source)
            elif not all_finite(flat):
                raise DivergenceError(
                    f"the gradient is not finite in {self._dtype}: the inputs or the weights are too large, or a "
                    "formula has no finite slope at some row"
                )
            weights, biases = architecture.split(flat)
            if penalty:
                add_penalty_gradient(penalty, self.weights, weights)
            found = Gradients(self._penalised(cost, penalty), weights, biases, parameters=architecture.named(flat))
            if not per_row:
                return found
            a, deltas, by_input = trace_rows(architecture, self._engine.read(0), rows.prepared(source.read()))
            ends = self._blueprint.ends
            a, deltas = [a[end] for end in ends], [deltas[end - 1] for end in ends[1:]]
            return replace(found, activations=a, deltas=deltas, inputs=by_input)

    def standardize(self, X: Any, sample_weight: Any = None) -> None:
        """Set `scaling` so that the columns of X reach the first layer at a size of about 1.

        Columns in which a quarter or more of the values are zero are not centred, so sparse input stays sparse.
        """
        x = inputs.matrix("X", X, self.layers[0], _FLOAT64, self._gpu)
        weight = None if sample_weight is None else weighting.sample_weights(sample_weight, x.shape[0])
        if not x.shape[0] or (weight is not None and not weight.any()):
            raise ValueError("X has no rows to take statistics from")
        self.scaling = Moments.of(x, weight).stage()

    def _name_overflow(self, source: ArraySource | ChunkSource) -> None:
        """Raise for the first row whose output is not finite, if there is one."""
        first = 0
        for piece in source.pieces():
            try:
                first += len(inputs.finite_outputs(self._engine.forward(piece._replace(weight=None))[1], first))
            except OutputOverflowError as error:
                raise DivergenceError(str(error)) from None

    def _penalised(self, cost: float, penalty: float) -> float:
        if penalty:
            cost += penalty_cost(penalty, self.weights)
        if not math.isfinite(cost):
            raise DivergenceError(
                f"the cost overflows {self._dtype}: the outputs or the targets are too large. Scale the inputs and "
                "targets to about 1, or use precision='float64'"
            )
        return cost


def _chosen(optimizer: object, progress: Progress) -> Optimizer | LBFGS:
    """The optimizer that a call names, or else the network's last one."""
    if optimizer is None:
        optimizer = _DEFAULT_OPTIMIZER if progress.kept is None else progress.kept
        if isinstance(optimizer, str):
            raise ValueError(f"the network's last optimizer, {optimizer:.50}, is not one of gpubp's: pass optimizer=")
    if not isinstance(optimizer, (Optimizer, LBFGS)):
        raise TypeError(f"optimizer must be one such as gpubp.Adam(lr=1e-3), not {optimizer!r}")
    return optimizer


def load(
    path: str | os.PathLike[str],
    device: str = "auto",
    *,
    engine: str = "fused",
    threads: int | None = None,
    autotune: bool = False,
) -> Network:
    """Open a model file or a checkpoint, on any device."""
    return Network._from_contents(model_file.read(path), path, device, engine, threads, autotune)
