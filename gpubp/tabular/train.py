"""`gpubp.train`: one call from data to a trained `Predictor`."""

from __future__ import annotations

import os
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from gpubp import devices
from gpubp.arguments import non_negative, one_of, whole
from gpubp.costs import as_cost
from gpubp.network import Network
from gpubp.tabular import bounds, copies, fitting, matrix, preparation, readers, resuming
from gpubp.tabular import holdout as holding
from gpubp.tabular import recipe as recipes
from gpubp.tabular.advice import option
from gpubp.tabular.columns.table import counted, listed, quoted
from gpubp.tabular.examples import Examples
from gpubp.tabular.holdout import Seen
from gpubp.tabular.predictor import Predictor
from gpubp.tabular.preparation import Prepared
from gpubp.tabular.readers import Hints, TableOrArrays
from gpubp.tabular.report import Report, column_lines, score_line
from gpubp.tabular.target import TASKS, Classes, Values
from gpubp.training import distributed
from gpubp_kernels import compiling
from gpubp_kernels.backend import is_sparse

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
    seed: int | None = None,
    device: str = "auto",
    threads: int | None = None,
    autotune: bool = False,
    resume: Predictor | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    comm: Any = None,
    curves: bool = False,
    verbose: bool | Callable[[str], object] = True,
    **settings: Any,
) -> Predictor:
    """Learn the column `target` of a data frame or a file, by default its last; or y from a pair (X, y).

    task        "classification" or "regression"; None infers it
    test        other data to score on. Without it, the share `holdout` of the rows is set aside: by default a tenth,
                or up to a fifth of a small table
    ignore      columns to leave out; `categories` and `numbers` are columns to read as such
    seed        fixes the split, the initial weights, the row order and the dropout masks; 0 for a new model
    resume      a predictor whose copy is trained further, with its columns, labels and settings
    checkpoint  a file to keep up to date meanwhile. If it exists and `resume` was loaded from it, its run carries on
    comm        an mpi4py communicator whose ranks all make this call, and train one network; rank 0 alone prints
    curves      scores the test rows after each epoch, if there are no validation rows, for `report.history`
    verbose     prints what is done, with a progress bar. A function is given the lines, and a bar needs a terminal
    settings    hidden, activation, cost, precision, optimizer, lr, weight_decay, batch_size, epochs, l2, dropout
                and patience; and, for files, separator, decimal, header, encoding and dates
    """
    began, group = time.perf_counter(), None if comm is None else distributed.of(comm)
    verbose = False if group and group.rank else verbose
    say = verbose if callable(verbose) else print if verbose else lambda line: None
    with group.together() if group else nullcontext():
        if unknown := set(settings) - {*_READING, *recipes.SETTINGS}:
            raise TypeError(f"train() has no setting {listed(sorted(unknown))}")
        reading = Hints(**{name: settings[name] for name in _READING if name in settings})
        asked, seed = recipes.checked(settings), None if seed is None else whole("seed", seed, 0)
        task = None if task is None else one_of("task", task, TASKS)
        share = None if holdout is None else non_negative("holdout", holdout, below=1)
        devices.resolve(device)  # fails before a long read

        given = {"left out": ignore, "category": categories, "number": numbers}
        uses = {use: [columns] if isinstance(columns, str | int) else columns for use, columns in given.items()}
        loaded, *own_test = _read(data, target, replace(reading, verbatim=tuple(uses["category"])), resume)
        if test is not None or own_test:
            if share:
                raise ValueError("holdout has no use where there are separate test rows; leave it out")
            share = 0.0
        run, placement = None, {"device": device, "threads": threads, "autotune": autotune}
        if resume:
            resuming.check_columns(resume, loaded, target, uses)
            prepared = preparation.for_resumed_model(loaded, resume, share)
            run = resuming.unfinished_run(resume, checkpoint)
            asked |= {name: value for name, value in (("task", task), ("seed", seed)) if value is not None}
            predictor = resuming.resumed(resume, asked, len(prepared.training), run, **placement)
        else:
            prepared = preparation.for_new_model(loaded, target, task, uses, share, seed or 0)
            predictor = _new(prepared, asked, seed=seed or 0, **placement)
        del loaded
        held_out, sure = _note_rows(predictor, prepared, share)
        if run and predictor.seen is not prepared.seen:
            raise ValueError(f"{checkpoint} is of a run on other rows; give it the data that it began with")
        skipped = 0
        if test is not None or own_test:
            tested = own_test[0] if test is None else predictor.read(test, reading)
            held_out, sure, skipped = _note_test_rows(predictor, prepared.examples, predictor.examples(tested))
        _describe(prepared, target is None and not isinstance(data, tuple), say, bool(verbose))
        if run:
            curves = bool(run.history.validation_cost)  # a resumed run keeps the setting that it began with
        plan = fitting.plan(predictor, prepared, held_out if curves else None)
        columns = prepared.columns
        del prepared
        counts = plan.counts | {"test": len(held_out.y) if held_out else 0}
        say("Rows: " + ", ".join(f"{count:,} for {role}" for role, count in counts.items() if count))
        say(fitting.describe(predictor, plan))

    ready, compiled = time.perf_counter(), compiling.seconds()
    bar = sys.stderr.isatty() if callable(verbose) else verbose
    predictor.epochs = predictor.network.epochs + plan.recipe.epochs  # for the checkpoints
    history = fitting.fit(predictor, plan, bar, say, checkpoint=checkpoint, resume=bool(run), comm=comm)
    predictor.epochs = predictor.network.epochs
    predictor.attach()
    compiled = compiling.seconds() - compiled
    seconds = {"reading": ready - began, "compiling": compiled, "training": time.perf_counter() - ready - compiled}
    score = predictor.score(held_out, sure) if held_out else None
    kept = f", keeping epoch {history.best_epoch}" if history.best_epoch else ""
    among = f" on {counted(group.size, 'rank')}" if group else ""
    say(f"Trained: {counted(len(history.cost), 'epoch')} in {seconds['training']:.1f} s{among}{kept}")
    say(f"Test: {score_line(score, skipped)}" if score else "Test: no rows were held out")
    if score and score.is_trivial:
        warnings.warn("on the test rows, the model does no better than one that always answers the same", stacklevel=2)
    predictor.report = Report(columns, counts, history, score, seconds)
    return predictor


def was_trained_on(model: Predictor, data: Any, target: str | int | None, reading: Hints) -> bool:
    """Whether `data` begins with one of the model's own data sets."""
    examples = model.examples(_read(data, target, reading, model)[0])
    return holding.recognise(model.seen, holding.row_hashes(model.seen, examples))[0] is not None


def _read(data: Any, target: str | int | None, hints: Hints, resume: Predictor | None) -> list[TableOrArrays]:
    """The rows to train on, and any that the data itself sets apart for testing."""
    name = target if isinstance(target, str) else None
    verbatim = (*hints.verbatim, -1 if target is None else target)
    hints = replace(hints, names=(name,) if name else (), verbatim=verbatim, array=name)
    return readers.read(data, resume.hints(hints) if resume else hints)


def _new(prepared: Prepared, asked: dict[str, Any], **settings: Any) -> Predictor:
    """An untrained predictor. `settings` are passed on to `Network`."""
    encoder, target, rows = prepared.encoder, prepared.target, prepared.training
    recipe = recipes.default_recipe(len(rows), encoder.width, target.task, prepared.image).changed(asked)
    if isinstance(target, Values):
        target = target.scaled(prepared.examples.y[rows], as_cost(recipe.cost))
    layers = [encoder.width, *recipe.hidden, target.width]
    net = Network(layers, recipe.activation, recipe.cost, precision=recipe.precision, **settings)
    if isinstance(encoder, matrix.MatrixEncoder):
        matrix.set_scaling(net, prepared.examples.take(rows), prepared.image)
    x = prepared.examples.columns().x
    shared = prepared.image or is_sparse(x)  # a column that is mostly 0 says little about its range
    return Predictor(net, encoder, target, recipe, bounds=np.full((2, 1 if shared else x.shape[1]), np.nan))


def _note_rows(predictor: Predictor, prepared: Prepared, share: float | None) -> tuple[Examples | None, bool]:
    """Record the training rows and their bounds. Return the held-out rows, and whether they are known to be new."""
    examples, rows = prepared.examples, prepared.training
    trained = np.zeros(len(examples.y), bool)
    trained[rows] = True
    predictor.seen = holding.updated(prepared.seen, holding.row_hashes(prepared.seen, examples), trained, share)
    # A table's encoding stays as it was first fitted, and levels off where its bounds say.
    if predictor.bounds is not None and not (prepared.seen and examples.cells is not None):
        predictor.bounds = bounds.widened(predictor.bounds, examples.columns(rows))
    if isinstance(predictor.target, Values):
        predictor.target = predictor.target.trained_on(examples.y[rows])
    return None if trained.all() else examples.take(np.flatnonzero(~trained)), predictor.seen[-1].sure


def _note_test_rows(predictor: Predictor, training: Examples, test: Examples) -> tuple[Examples, bool, int]:
    """Record which of the separate test rows were trained on.

    Return the other rows, whether they are known to be new, and the number of rows that were trained on.
    """
    test, seen = copies.hashed(test), predictor.seen
    trained, sure = holding.trained_rows(seen, training, test)
    trained |= holding.trained_rows(seen, test)[0]
    if trained.all():
        raise ValueError("the model is trained on every one of the test rows, so they cannot score it: give others")
    predictor.tested = Seen.of(holding.row_hashes(seen, test), trained, holding.version(seen), sure)
    return test.take(np.flatnonzero(~trained)), sure, int(trained.sum())


def _describe(prepared: Prepared, by_default: bool, say: Callable[[str], object], verbose: bool) -> None:
    target = prepared.target
    if by_default and prepared.columns:
        say(f"Target: {quoted(target.name)}, the last column ({option('target')} chooses another)")
    classes = f" among {listed(target.labels, 10)}" if isinstance(target, Classes) else ""
    override = "" if prepared.reason.startswith("as ") else f"; {option('task')} overrides"
    say(f"Task: {target.task} of {quoted(target.name)}{classes} ({prepared.reason}{override})")
    if prepared.columns:
        say("\n".join(["Columns:", *column_lines(prepared.columns)]))
    for column in prepared.columns:
        if column.warning and not (verbose and column.use in ("number", "date")):  # those are in the column's line
            warnings.warn(column.warning, stacklevel=3)
