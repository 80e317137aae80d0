"""`gpubp.train`: one call from data to a trained `Predictor`."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from gpubp import devices, readers
from gpubp.arguments import non_negative, one_of, whole
from gpubp.costs import as_cost
from gpubp.network import Network
from gpubp.predictor import holdout as holding
from gpubp.predictor import matrix, preparation
from gpubp.predictor.holdout import Seen
from gpubp.predictor.predictor import Examples, Loaded, Predictor
from gpubp.predictor.preparation import Prepared
from gpubp.predictor.recipe import Recipe, default_recipe
from gpubp.predictor.report import Report, column_lines
from gpubp.predictor.target import TASKS, Classes, Values
from gpubp.readers import Hints
from gpubp.stopping import EarlyStopping
from gpubp.tables.encoder import TableEncoder
from gpubp.tables.table import counted, find_column, listed, quoted

_VALIDATION_SHARE, _VALIDATION_ROWS = 0.1, 20_000
_READING = ("separator", "decimal", "header", "encoding", "dates")

Columns = str | int | Sequence[str | int]


def train(
    data: Any,
    target: str | int | None = None,
    *,
    task: str | None = None,
    test: Any = None,
    holdout: float | None = None,
    ignore: Columns = (),
    categories: Columns = (),
    numbers: Columns = (),
    seed: int = 0,
    device: str = "auto",
    threads: int | None = None,
    resume: Predictor | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    curves: bool = False,
    verbose: bool | Callable[[str], object] = True,
    **settings: Any,
) -> Predictor:
    """Learn the column `target` of a data frame or a file, by default its last; or y from a pair (X, y).

    task        "classification" or "regression"; None infers it
    test        other data to score on. Without it, the share `holdout` of the rows is set aside: by default a fifth
    ignore      columns to leave out; `categories` and `numbers` are columns to read as such
    resume      a predictor to train further, with its columns, labels and settings
    checkpoint  a file to keep up to date meanwhile. If it exists and `resume` was loaded from it, its run carries on
    curves      scores the test rows after each epoch, if there are no validation rows, for `report.history`
    verbose     prints what is done and draws a progress bar; a function is given the lines instead
    settings    hidden, activation, cost, precision, optimizer, lr, weight_decay, batch_size, epochs, l2, dropout
                and patience; and, for files, separator, decimal, header, encoding and dates
    """
    began = time.perf_counter()
    say = verbose if callable(verbose) else print if verbose else lambda line: None
    if unknown := set(settings) - {*_READING, *(setting.name for setting in fields(Recipe))}:
        raise TypeError(f"train() has no setting {listed(sorted(unknown))}")
    hints = Hints(**{name: settings.pop(name) for name in _READING if name in settings})
    asked, seed, device = Recipe(**settings), whole("seed", seed, 0), devices.resolve(device)
    task = None if task is None else one_of("task", task, TASKS)
    share = None if holdout is None else non_negative("holdout", holdout, below=1)
    if resume:
        hints = resume.hints(hints)
    else:
        name = target if isinstance(target, str) else None
        hints = replace(hints, names=(name,) if name else (), verbatim=(-1 if target is None else target,), array=name)
    first, *own_test = readers.read(data, hints)
    share = 0.0 if test is not None or own_test else share
    if resume:
        prepared = preparation.again(Loaded(first, hints.dates), resume, share)
        predictor = _resumed(resume, asked, target, task, len(prepared.training))
    else:
        given = {"left out": ignore, "category": categories, "number": numbers}
        uses = {use: [columns] if isinstance(columns, str | int) else columns for use, columns in given.items()}
        from_file = isinstance(data, str | os.PathLike)
        prepared = preparation.afresh(Loaded(first, hints.dates), target, task, uses, share, seed, from_file)
        predictor = _new(prepared, asked, seed, device, threads)
    del first
    held_out = _note_rows(predictor, prepared)
    if test is not None or own_test:
        loaded = Loaded(own_test[0], hints.dates) if test is None else predictor.read(test, hints)
        held_out = predictor.unseen(predictor.examples(loaded))
    _describe(prepared, say)
    for column in prepared.columns:
        if column.warning and not (verbose and column.use in ("number", "date")):  # those are in the column's line
            warnings.warn(column.warning, stacklevel=2)
    carry_on = resume is not None and checkpoint is not None and os.path.exists(checkpoint)
    predictor.report = _fit(predictor, prepared, held_out, began, curves, checkpoint, carry_on, say, bool(verbose))
    return predictor


def _new(prepared: Prepared, asked: Recipe, seed: int, device: str, threads: int | None) -> Predictor:
    encoder, target, rows = prepared.encoder, prepared.target, prepared.training
    recipe: Any = asked.over(default_recipe(len(rows), encoder.width, target.task, prepared.image))
    if isinstance(target, Values):
        target = target.scaled(prepared.examples.y[rows], as_cost(recipe.cost))
    layers = [encoder.width, *recipe.hidden, target.width]
    net = Network(layers, recipe.activation, recipe.cost, None, device, recipe.precision, seed=seed, threads=threads)
    if isinstance(encoder, matrix.MatrixEncoder):
        net.scaling = matrix.input_scaling(prepared.examples.take(rows).x, prepared.image)
    return Predictor(net, encoder, target, recipe)


def _resumed(earlier: Predictor, asked: Recipe, target: str | int | None, task: str | None, rows: int) -> Predictor:
    net, names = earlier.network, getattr(earlier.encoder, "names", None)
    fixed: dict[str, Any] = {
        "hidden": net.layers[1:-1],
        "cost": net.cost.name,
        "precision": earlier.recipe.precision or net.precision,
    }
    fixed |= {"activation": net.activations[0].name} if net.activations else {}
    wanted = asked.given() | ({"task": task} if task else {})
    if names and target is not None:
        position = find_column(names, target)
        wanted["target"] = target if position is None else names[position]
    for name, value in (fixed | {"task": earlier.task, "target": earlier.target.name}).items():
        if wanted.get(name, value) != value:
            raise ValueError(f"the model to resume has the {name} {value!r}, not {wanted[name]!r}; that cannot change")
    defaults = earlier.recipe.over(default_recipe(rows, net.layers[0], earlier.task, False))
    return replace(earlier, recipe=replace(asked.over(defaults), **fixed))


def _note_rows(predictor: Predictor, prepared: Prepared) -> Examples | None:
    """Record which rows are trained on, and return the others."""
    trained = np.zeros(len(prepared.examples.y), bool)
    trained[prepared.training] = True
    record = Seen.of(holding.row_hashes(*prepared.examples), trained)
    predictor.seen = (*(earlier for earlier in predictor.seen if earlier.digest != record.digest), record)
    return None if trained.all() else prepared.examples.take(np.flatnonzero(~trained))


def _describe(prepared: Prepared, say: Callable[[str], object]) -> None:
    target = prepared.target
    classes = f" among {listed(target.labels, 10)}" if isinstance(target, Classes) else ""
    override = "" if prepared.reason.startswith("as ") else "; --task overrides"
    say(f"Task: {target.task} of {quoted(target.name)}{classes} ({prepared.reason}{override})")
    if prepared.columns:
        say("\n".join(["Columns:", *column_lines(prepared.columns)]))


def _fit(
    predictor: Predictor,
    prepared: Prepared,
    held_out: Examples | None,
    began: float,
    curves: bool,
    checkpoint: str | os.PathLike[str] | None,
    carry_on: bool,
    say: Callable[[str], object],
    progress: bool,
) -> Report:
    recipe: Any = predictor.recipe
    net, target, examples, rows = predictor.attach(), predictor.target, prepared.examples, prepared.training
    watched, aside = held_out if curves else None, rows[:0]
    if recipe.patience:
        share = min(_VALIDATION_SHARE, _VALIDATION_ROWS / len(rows))
        rows, aside = holding.split(rows, examples.y if isinstance(target, Classes) else None, share, net.seed)
        watched = examples.take(aside) if len(aside) else watched
    if watched and isinstance(target, Classes):
        watched = watched.take(np.flatnonzero(watched.y >= 0))
    counts = {"training": len(rows), "validation": len(aside), "test": len(held_out.y) if held_out else 0}
    say("Rows: " + ", ".join(f"{count:,} for {role}" for role, count in counts.items() if count))
    say(
        f"Network: {'-'.join(map(str, net.layers))}, {recipe.activation or 'linear'}, {recipe.cost}, on {net.device} "
        f"in {net.precision}; {recipe.optimizer} at {recipe.lr:g}, batches of {recipe.batch_size:,}, dropout "
        f"{recipe.dropout:g}, {'up to ' * bool(len(aside))}{counted(recipe.epochs, 'epoch')}"
    )
    ours = isinstance(predictor.encoder, TableEncoder) and isinstance(examples.x, np.ndarray)
    x, y = examples.squeeze(rows) if ours else examples.take(rows)
    ready = time.perf_counter()
    history = net.fit(
        x,
        target.for_network(y),
        recipe.epochs,
        recipe.batch_size,
        recipe.make_optimizer(),
        recipe.l2,
        validation=(watched.x, target.for_network(watched.y)) if watched and len(watched.y) else None,
        dropout=recipe.dropout if len(net.layers) > 2 else 0.0,
        schedule=recipe.make_schedule(len(rows)),
        early_stopping=EarlyStopping("cost", recipe.patience) if len(aside) else None,
        progress=progress,
        checkpoint=checkpoint,
        resume=carry_on,
    )
    seconds = {"reading": ready - began, "training": time.perf_counter() - ready}
    score = predictor.score(held_out) if held_out else None
    kept = f", keeping epoch {history.best_epoch}" if history.best_epoch else ""
    say(f"Trained: {counted(len(history.cost), 'epoch')} in {seconds['training']:.1f} s{kept}")
    say(f"Test: {score} that were not trained on" if score else "Test: no rows were held out")
    return Report(prepared.columns, counts, history, score, seconds)
