"""One call to `fit`: its epochs, and what happens between them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gpubp import lbfgs, training
from gpubp.checkpoints import Checkpoint, Writer
from gpubp.errors import DivergenceError
from gpubp.evaluation import Scorer
from gpubp.history import History
from gpubp.model import Model
from gpubp.schedules import OnPlateau, Schedule
from gpubp.stopping import EarlyStopping, Patience
from gpubp_kernels.backend import HostArray
from gpubp_kernels.contract import Data

Callback = Callable[[Any, History], object]  # of the network and the history so far; True stops the run


class Run:
    """A plain run. Each `with_` method adds a feature and checks it; an unused one costs one test per epoch."""

    _scorer: Scorer | None = None
    _patience: Patience | None = None
    _best: HostArray | None = None
    _schedule: Schedule | None = None
    _plateau: OnPlateau | None = None
    _callbacks: tuple[Callback, ...] = ()
    _writer: Writer | None = None
    _show_progress = False
    _bar: Any = None

    def __init__(self, net: Model, data: Data, epochs: int) -> None:
        self._net, self._data, self._epochs = net, data, epochs
        self._first_step, self.history = net._engine.steps, History()

    def with_validation(self, held_out: Data) -> None:
        self._scorer = Scorer(held_out, self._net.cost)

    def with_early_stopping(self, rule: EarlyStopping) -> None:
        if not isinstance(rule, EarlyStopping):
            raise TypeError(f"early_stopping must be one such as gpubp.EarlyStopping('cost', 10), not {rule!r}")
        self._require(rule.metric, "early stopping")
        self._patience = Patience(rule)

    def with_schedule(self, schedule: Schedule) -> None:
        self._schedule, self._plateau = schedule, schedule.plateau
        if self._plateau and self._plateau.metric != "cost":
            self._require(self._plateau.metric, "the schedule")

    def with_callbacks(self, callbacks: Callback | Iterable[Callback]) -> None:
        self._callbacks = tuple(callbacks) if isinstance(callbacks, Iterable) else (callbacks,)
        if not all(map(callable, self._callbacks)):
            raise TypeError(f"callbacks must be functions of (network, history), not {callbacks!r}")

    def with_progress_bar(self) -> None:
        self._show_progress = True

    def with_checkpoints(self, writer: Writer) -> None:
        self._writer = writer

    def resume(self, checkpoint: Checkpoint) -> None:
        """Give the network the checkpoint's state, and take up its run. Call this last."""
        for name, value in self._terms().items():
            if checkpoint.terms.get(name) != value:
                raise ValueError(
                    f"the checkpoint is of another run: its {name} is {checkpoint.terms.get(name)!r}, not {value!r}"
                )
        self._net._restore(checkpoint.state)
        self.history, self._best, self._first_step = checkpoint.history, checkpoint.best, checkpoint.first_step
        if self._patience:
            for value in self._values(self._patience.rule.metric):
                self._patience.observe(value)
            self._note_patience(self._patience)

    def descend(self, recipe: training.Recipe) -> History:
        """Train by mini-batches."""
        net, history = self._net, self.history
        if self._schedule:
            steps = self._epochs * -(-self._data.x.shape[0] // recipe.batch)
            recipe.schedule, recipe.planned = self._schedule, range(self._first_step, self._first_step + steps)
        if not self._plateau:
            net._progress.plateau = None
        advance = self._open_bar() if self._show_progress else None
        try:
            while len(history.cost) < self._epochs and not history.stopped:
                cost, rate = training.run_epoch(net._engine, net._progress, self._data, recipe, advance)
                history.lr.append(rate)
                self._end_epoch(cost)
        finally:
            self._close()
        return history

    def minimise(self, settings: lbfgs.LBFGS, penalty: float) -> History:
        """Train by L-BFGS."""
        net, history = self._net, self.history
        advance = self._open_bar() if self._show_progress else None

        def after_iteration(cost: float) -> bool:
            if advance:
                advance(1)
            self._end_epoch(cost)
            return history.stopped is not None

        try:
            if (left := self._epochs - len(history.cost)) > 0 and not history.stopped:
                cause = lbfgs.minimise(net._engine, net._progress, self._data, settings, penalty, left, after_iteration)
                history.stopped = cause or history.stopped
                if cause and self._writer:
                    self._save(self._writer)
        finally:
            self._close()
        return history

    def _end_epoch(self, cost: float) -> None:
        net, history = self._net, self.history
        history.cost.append(cost)
        if self._scorer:
            self._validate(self._scorer)
        if self._patience:
            self._patience.observe(self._values(self._patience.rule.metric)[-1])
            if self._patience.best_epoch == len(history.cost):
                self._best = net._engine.read(0)
            self._note_patience(self._patience)
        if self._plateau:
            value = self._values(self._plateau.metric)[-1]
            net._progress.plateau = self._plateau.after_epoch(net._progress.plateau, value)
        if self._bar is not None:
            self._describe()
        try:
            for callback in self._callbacks:
                self._call(callback)
        finally:  # a callback's failure does not lose the epoch
            writer = self._writer
            if writer and (history.stopped or len(history.cost) == self._epochs or writer.is_due(len(history.cost))):
                self._save(writer)

    def _call(self, callback: Callback) -> None:
        engine, answer = self._net._engine, callback(self._net, self.history)
        if self._net._engine is not engine:
            raise RuntimeError("a callback may not move the network that is being trained")
        if answer is True or answer is np.True_:
            self.history.stopped = self.history.stopped or "callback"

    def _validate(self, scorer: Scorer) -> None:
        result = scorer(self._net._engine)
        if not math.isfinite(result.cost):
            raise DivergenceError(
                f"training diverged in epoch {self._net.epochs}: the validation cost is no longer finite. "
                "Lower the learning rate, or scale the inputs and targets to about 1"
            )
        for metric in scorer.metrics:
            self._values(metric).append(getattr(result, metric))

    def _values(self, metric: str) -> list[float]:
        return getattr(self.history, f"validation_{metric}") if self._scorer else self.history.cost

    def _require(self, metric: str, user: str) -> None:
        if not self._scorer:
            raise ValueError(f"{user} follows the validation {metric}, so it needs validation=(X_val, y_val)")
        if metric not in self._scorer.metrics:
            raise ValueError(f"these validation targets have no {metric}; give {user} one of {self._scorer.metrics}")

    def _note_patience(self, patience: Patience) -> None:
        self.history.best_epoch = patience.best_epoch or None
        if patience.exhausted:
            self.history.stopped = "patience"

    def _terms(self) -> dict[str, Any]:
        return {
            "number of rows": self._data.x.shape[0],
            "list of validation metrics": self._scorer.metrics if self._scorer else [],
            "early stopping metric": self._patience.rule.metric if self._patience else None,
        }

    def _save(self, writer: Writer) -> None:
        state = self._net._state()
        writer.write(Checkpoint(state, self._best, self.history, self._epochs, self._first_step, self._terms()))

    def _open_bar(self) -> Callable[[float], object]:
        from tqdm import tqdm

        layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        bar = self._bar = tqdm(total=self._epochs, initial=len(self.history.cost), bar_format=layout, miniters=0)
        self._describe()
        return lambda share: bar.update(min(share, self._epochs - bar.n))  # the shares' rounding must not pass the end

    def _describe(self) -> None:
        history = self.history
        metrics = self._scorer.metrics if self._scorer else []
        shown = {"cost": history.cost} | {f"validation {metric}": self._values(metric) for metric in metrics[-1:]}
        self._bar.n = min(len(history.cost), self._epochs)
        self._bar.set_description_str(f"epoch {len(history.cost)}/{self._epochs}", refresh=False)
        postfix = ", ".join(f"{name} {values[-1]:.4g}" for name, values in shown.items() if values)
        self._bar.set_postfix_str(postfix, refresh=False)

    def _close(self) -> None:
        if self._best is not None:
            self._net._engine.write(0, self._best)
        if self._bar is not None:
            self._bar.close()
