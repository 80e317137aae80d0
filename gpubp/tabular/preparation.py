"""From data to the rows to train on and the rows to test on."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpubp.tabular import copies, holdout, matrix
from gpubp.tabular.advice import option
from gpubp.tabular.columns.encoder import TableEncoder
from gpubp.tabular.columns.inference import Column
from gpubp.tabular.columns.table import Cells, Table, counted, find_column, is_missing, listed, quoted, unique_names
from gpubp.tabular.examples import Examples
from gpubp.tabular.holdout import Seen
from gpubp.tabular.matrix import MatrixEncoder
from gpubp.tabular.predictor import Encoder, Predictor, rows_with_target
from gpubp.tabular.readers import Arrays, TableOrArrays
from gpubp.tabular.target import Classes, TargetSpec, Values, as_labels, infer_task
from gpubp_kernels.backend import HostArray


class Prepared(NamedTuple):
    encoder: Encoder
    target: TargetSpec  # values are not yet scaled, unless training is resumed
    reason: str  # why this task was chosen
    columns: list[Column]
    image: bool
    examples: Examples  # all rows that have a target
    training: HostArray  # the indices of the examples to train on; the others are held out
    seen: tuple[Seen, ...] = ()  # what the network has been trained on before


def _test_share(rows: int, asked: float | None) -> float:
    """The share of rows to hold out, each of which is lost to training.

    By default it is a tenth, or up to a fifth to reach 100 rows, and at most 100,000 rows.
    """
    return min(max(0.1, 100 / rows), 0.2, 100_000 / rows) if asked is None else asked


def _split(target: TargetSpec, y: HostArray, share: float | None, seed: int, groups: HostArray | None) -> HostArray:
    rows, share = np.arange(len(y), dtype=np.int32), _test_share(len(y), share)
    classes = y if isinstance(target, Classes) else None
    training = holdout.split(rows, classes, share, seed, groups)[0] if share else rows
    if len(training) < 2:
        raise ValueError("there must be at least two rows to train on")
    return training


def for_new_model(
    data: TableOrArrays,
    wanted: str | int | None,
    task: str | None,
    uses: Mapping[str, Sequence[str | int]],
    share: float | None,
    seed: int,
) -> Prepared:
    """Choose the task, split the rows, and fit the encoders on the training rows.

    `uses` gives the columns that the user wants "left out", or read as "category" or "number".
    """
    for note in data.notes:
        warnings.warn(note, stacklevel=3)
    if len(data) < 2:
        raise ValueError(f"there must be at least two rows to train on, and the data has {counted(len(data), 'row')}")
    column = -1
    if isinstance(data, Arrays) and data.alone:
        column, wanted = target_column(data.x.shape[1], wanted), None
        data = data.split(column)
    name, cells = _target_cells(data, wanted)
    forced = {}
    if isinstance(data, Table):
        forced = {data.column_name(column): use for use, columns in uses.items() for column in columns}
        if twins := [other for other in data.namesakes(name) if forced.get(other) != "left out"]:
            raise ValueError(
                f"more than one column is named {quoted(data.written[name])}, as the target is: rename the others, "
                f"or leave out {listed(twins)} with {option('ignore')}"
            )
    reason, as_categories = "as asked", forced.get(name) == "category"
    if task is None and forced.get(name) in ("category", "number"):
        task = "classification" if as_categories else "regression"
    elif task is None:
        task, reason = infer_task(name, cells, data.labelled)
    classify = task == "classification"
    target = _classes(name, as_labels(cells), data, as_categories, reason) if classify else Values.of(name, cells)
    y, present = target.read(cells)
    rows = rows_with_target(name, present)
    y = y if len(rows) == len(data) else y[rows]
    if isinstance(data, Arrays):
        refuse_uses(uses)
        arrays = MatrixEncoder.of(data, column)
        everything = Examples(arrays.encode(data), present)
        examples = copies.hashed(everything.take(rows)._replace(y=y))
        training = _split(target, y, share, seed, copies.find(examples).groups if share != 0 else None)
        return Prepared(arrays, target, reason, [], matrix.is_image(data, everything.in_memory().x), examples, training)

    def fitted(training: HostArray) -> tuple[TableEncoder, list[Column], list[HostArray], Examples]:
        encoder, columns, values = TableEncoder.fitted(data, name, rows[training], forced, straight=not classify)
        values = values if len(rows) == len(data) else [column[rows] for column in values]
        return encoder, columns, values, copies.hashed(Examples(None, y, cells=encoder.cells(values)))

    # Copies may differ in a column that is left out, and the training rows decide which columns are. So split once,
    # look for copies, and split again if there are any.
    encoder, columns, values, examples = fitted(training := _split(target, y, share, seed, None))
    if share != 0 and (groups := copies.find(examples).groups) is not None:
        encoder, columns, values, examples = fitted(training := _split(target, y, share, seed, groups))
    return Prepared(encoder, target, reason, columns, False, examples._replace(x=encoder.matrix(values)), training)


def refuse_uses(uses: Mapping[str, Sequence[str | int]]) -> None:
    if any(uses.values()):
        raise ValueError("only a table's columns can be left out, or read as categories or numbers")


def target_column(width: int, wanted: str | int | None) -> int:
    """A matrix's target column, 0 or -1. Removing any other column would copy the matrix."""
    if wanted is None:
        warnings.warn(
            f"took the last column for the targets; {option('target')} gives an .npy file of them", stacklevel=4
        )
        return -1
    position = find_column([""] * width, wanted)
    if position not in (0, width - 1):
        raise ValueError(f"{option('target')} must be 0, -1 or an .npy file for a matrix, not {quoted(wanted)}")
    return -1 if position else 0


def _target_cells(data: TableOrArrays, wanted: str | int | None) -> tuple[str, Cells | HostArray]:
    if isinstance(data, Table) and data.y_name is None:
        name = list(data.columns)[-1] if wanted is None else data.column_name(wanted)
        return name, data.columns[name]
    if data.y is None:
        raise ValueError(f"the data has inputs, but no targets{'' if wanted is None else f' named {quoted(wanted)}'}")
    if isinstance(data, Arrays) and data.named:
        return Path(wanted).name.removesuffix(".npy") if isinstance(wanted, str) else "y", data.y
    warn_if_unused(wanted)
    if isinstance(data, Arrays):
        return "y", data.y
    twin = data.columns.get(name := data.y_name or "y")
    if twin and isinstance(data.y, Cells) and all(twin.text(row) == data.y.text(row) for row in range(len(twin))):
        raise ValueError(f"the targets are also among the inputs, as the column {quoted(name)}; drop it")
    return unique_names([*data.columns, name])[-1], data.y


def warn_if_unused(wanted: str | int | None) -> None:
    if wanted is not None and not str(wanted).lower().endswith(".npy"):
        warnings.warn(f"the data brings its own targets, so the target {quoted(wanted)} has no use", stacklevel=5)


def _classes(name: str, cells: Cells, data: TableOrArrays, as_categories: bool, reason: str) -> Classes:
    literal = as_categories or data.typed or isinstance(data, Arrays) or bool(cells.declared)
    target = Classes.of(name, cells, not data.typed, literal)
    if not literal and (marks := [word for word in cells.words if word.strip() and is_missing(word)]):
        remedy = option(f"categories={quoted(name)}", f"--categories {quoted(name)}")
        warnings.warn(
            f"in the target {quoted(name)}, {listed(marks, 3)} means an empty cell; if it is a class, give {remedy}",
            stacklevel=4,
        )
    if target.width < 2:
        only = f"only the class {quoted(target.labels[0])}" if target.labels else "no values"
        raise ValueError(f"the target {quoted(name)} has {only}; name another with {option('target')}")
    if target.width > max(20, len(cells) / 2) and reason != "as asked":
        raise ValueError(
            f"the target {quoted(name)} has {target.width:,} different values in {len(cells):,} rows, and they are not "
            f"numbers; name another with {option('target')}"
        )
    return target


def for_resumed_model(data: TableOrArrays, earlier: Predictor, share: float | None) -> Prepared:
    """Encode with the `earlier` model's columns and labels. Rows that it held out stay held out."""
    examples, net, seen = copies.hashed(earlier.examples(data)), earlier.network, earlier.seen
    if isinstance(earlier.target, Classes) and (strange := int((examples.y < 0).sum())):
        raise ValueError(f"{strange:,} rows have a label that the model has no output for; train a new model")
    if earlier.trained_elsewhere or not (
        seen or np.array_equal(net._state().slots[0], net._blueprint.initial_parameters())
    ):
        seen = (holdout.UNKNOWN_DATA,)
    groups = None if share == 0 else copies.find(examples).groups
    if share == 0 or not seen:
        training = _split(earlier.target, examples.y, share, net.seed, groups)
        return Prepared(earlier.encoder, earlier.target, "as before", [], False, examples, training, seen)

    record, known = holdout.recognise(seen, hashes := holdout.row_hashes(seen, examples))
    added = np.arange(len(known), len(hashes), dtype=np.int32)
    trained = np.append(known, np.ones(len(added), bool))
    # Added rows are known to be new only if they follow all the data that the model was trained on.
    if len(added) and all(record.leads(hashes) for record in seen):
        trained[holdout.split(added, None, _test_share(len(added), share), net.seed, groups)[1]] = False
    elif len(added):
        problem = f"the model may have been trained on any of {counted(len(added), 'row')} that it does not recognise"
        remedy = f"{option('test')} gives rows to score on"
        if share:
            raise ValueError(f"{problem}, so {option('holdout')} cannot apply; {remedy}")
        warnings.warn(f"{problem}, so none of them is held out; {remedy}", stacklevel=3)
    elif record and share not in (None, record.share):
        asked = _split(earlier.target, examples.y, share, net.seed, groups if record.version > 1 else None)
        if len(asked) != known.sum():
            raise ValueError(
                f"the model to resume holds out {(~known).sum():,} of these {len(known):,} rows, and they stay as "
                f"they are; leave out {option('holdout')}, or give 0"
            )
    if groups is not None:
        trained[added] = trained[groups[added]]
    return Prepared(earlier.encoder, earlier.target, "as before", [], False, examples, np.flatnonzero(trained), seen)
