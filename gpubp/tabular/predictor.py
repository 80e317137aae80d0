"""A network with its preprocessing: from the user's data to inputs, and from outputs to labels or units."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from gpubp import model_file
from gpubp.arguments import whole
from gpubp.data.inputs import finite_outputs
from gpubp.errors import OutputOverflowError
from gpubp.extras import require
from gpubp.network import Network
from gpubp.state import blaming
from gpubp.tabular import bounds, copies, holdout, readers, target
from gpubp.tabular.advice import option
from gpubp.tabular.columns.encoder import TableEncoder
from gpubp.tabular.columns.numbers import describe_strays
from gpubp.tabular.columns.table import Table, counted, quoted
from gpubp.tabular.examples import Examples
from gpubp.tabular.holdout import Seen
from gpubp.tabular.matrix import MatrixEncoder
from gpubp.tabular.readers import Arrays, Hints, TableOrArrays
from gpubp.tabular.recipe import Recipe, checked
from gpubp.tabular.report import Report, Score
from gpubp.tabular.target import Classes, TargetSpec, Values, as_probabilities
from gpubp_kernels.backend import HostArray

_ATTACHMENT = "predictor"
_PIECE_OUTPUTS = 1 << 18

Encoder = TableEncoder | MatrixEncoder


@dataclass(eq=False, repr=False)
class Predictor:
    """What `gpubp.train` returns and `gpubp train` saves.

    `data` is a data frame, a dict of columns or a path; or an array, if the training data was one. The keywords
    `separator`, `decimal`, `header`, `encoding` and `dates` settle what a file leaves ambiguous.
    """

    network: Network
    encoder: Encoder
    target: TargetSpec
    recipe: Recipe | None = None  # if `train` made the network
    seen: tuple[Seen, ...] = ()  # the data that it was trained on
    report: Report | None = None  # from the call to `train` that made it
    tested: Seen | None = None  # the separate rows that `train` scored it on
    bounds: HostArray | None = None  # (2, columns): each column's minimum and maximum in training
    from_checkpoint: bool = False
    epochs: int | None = None  # the most epochs of the network's training that `seen` accounts for

    def predict(self, data: Any, **reading: Any) -> HostArray:
        """One label or value for each row, in order."""
        answers = self._answers(self.outputs(self.read(data, Hints(**reading, every_row=True))))
        if isinstance(self.target, Classes):
            return self.target.label_array()[answers]
        return answers[:, 0] if self.target.width == 1 else answers

    def predict_proba(self, data: Any, **reading: Any) -> HostArray:
        """(rows, classes), in the order of `classes`."""
        self.require_probabilities()
        outputs = self.outputs(self.read(data, Hints(**reading, every_row=True)))
        return np.concatenate(list(map(as_probabilities, outputs)))

    def evaluate(self, data: Any, *, all_rows: bool = False, **reading: Any) -> Score:
        """Score the model on `data`. If that is its training data, only the held-out rows count, unless `all_rows`."""
        examples = self.examples(self.read(data, Hints(**reading)))
        return self.score(examples) if all_rows else self.score(*self.unseen(examples))

    @property
    def task(self) -> str:
        return self.target.task

    @property
    def classes(self) -> HostArray | None:
        return self.target.label_array() if isinstance(self.target, Classes) else None

    @property
    def trained_elsewhere(self) -> bool:
        """Whether `Network.fit` has since been called directly, on rows that `seen` may lack."""
        return self.epochs is not None and self.network.epochs > self.epochs

    def __repr__(self) -> str:
        return f"Predictor({self.task} of {self.target.name!r}, {self.network!r})"

    # The steps, which the command line takes one by one

    def require_probabilities(self) -> None:
        if not isinstance(self.target, Classes):
            raise ValueError("this model predicts values, which have no probabilities")
        if (cost := self.network.cost).targets not in ("distribution", "probability"):
            raise ValueError(f"the cost {cost!r} gives no probabilities; train with log_likelihood or cross_entropy")

    def hints(self, given: Hints) -> Hints:
        """Extend the `given` hints with what the model knows from its training data."""
        if isinstance(self.encoder, MatrixEncoder):
            array = given.array or (None if self.target.name == "y" else self.target.name)
            return replace(given, array=array, names=self.encoder.names or given.names, libsvm=self.encoder.libsvm)
        names, codes = self.encoder.names, [self.target.name] * isinstance(self.target, Classes)
        codes += [feature.name for feature in self.encoder.features if feature.kind == "category"]
        width = 0 if self.encoder.has_header else len(names)
        # Without a header, the columns after the target move up by one if it is absent.
        moved = [names.index(name) - 1 for name in codes if width and name in names]
        verbatim = (*given.verbatim, *codes, *moved)
        return replace(given, names=names, width=width, verbatim=verbatim, as_version_1=self.encoder.as_version_1)

    def read(self, data: Any, hints: Hints) -> TableOrArrays:
        return readers.read(data, self.hints(hints), test_only=True)[-1]

    def outputs(self, data: TableOrArrays) -> Iterator[HostArray]:
        """The network's outputs, in chunks of consecutive rows. There is always at least one chunk."""
        examples, data = self._encode(data)

        def describe(row: int, column: int, value: float) -> str:
            if isinstance(data, Table):
                name, cells = list(data.columns.items())[column]
                return f"column {quoted(name)} has {describe_strays(cells, np.array([row]))}"
            if isinstance(self.encoder, MatrixEncoder) and self.encoder.in_use:
                column = self.encoder.in_use[column]
            return f"column {column} has {value:g} in row {row}, counting from 0"

        if self.bounds is not None:
            bounds.warn_if_far(self.bounds, examples.columns(), describe)
        return self._outputs(examples)

    def _outputs(self, examples: Examples) -> Iterator[HostArray]:
        pieces = examples.pieces(max(1, _PIECE_OUTPUTS // self.target.width)) if len(examples.y) else [examples.x]
        first = 0
        for x in pieces:
            try:
                outputs = np.asarray(self.network.predict(x))
                if isinstance(self.target, Values):
                    with np.errstate(over="ignore"):
                        finite_outputs(self.target.answers(outputs, self.network.cost))
            except OutputOverflowError as error:
                raise OutputOverflowError(first + error.args[0], error.args[1]) from None
            first += len(outputs)
            yield outputs

    def _answers(self, outputs: Iterator[HostArray]) -> HostArray:
        return np.concatenate([self.target.answers(piece, self.network.cost) for piece in outputs])

    def examples(self, data: TableOrArrays) -> Examples:
        """The rows that have a target."""
        examples, data = self._encode(data)
        if data.y is None:
            raise ValueError(f"the data lacks the target, {quoted(self.target.name)}")
        y, present = self.target.read(data.y)
        return examples._replace(y=y).take(rows_with_target(self.target.name, present))

    def _encode(self, data: TableOrArrays) -> tuple[Examples, TableOrArrays]:
        """The inputs, without targets; and `data` as the encoder has aligned it."""
        for note in data.notes:
            warnings.warn(note, stacklevel=4)
        encoder, no_targets = self.encoder, np.broadcast_to(0, len(data))
        if isinstance(encoder, MatrixEncoder):
            data = encoder.aligned(data, self.target.name)
            return Examples(encoder.encode(data), no_targets), data
        if isinstance(data, Arrays):
            raise ValueError("the model was trained on a table, so it needs one: a data frame, a dict or a file")
        values = encoder.read(data := encoder.aligned(data, self.target.name))
        return Examples(encoder.matrix(values), no_targets, cells=encoder.cells(values)), data

    def unseen(self, examples: Examples) -> tuple[Examples, bool]:
        """The rows that a score may count, and whether they are known not to have been trained on."""
        examples = copies.hashed(examples) if self.seen else examples
        trained, sure = holdout.trained_rows((*self.seen, self.tested) if self.tested else self.seen, examples)
        if trained.all():
            raise ValueError(
                "the model may have been trained on every one of these rows, so a score on them would flatter it: "
                f"give other rows, or evaluate with {option('all_rows=True', '--all-rows')}"
            )
        return examples.take(np.flatnonzero(~trained)), sure and not self.trained_elsewhere

    def score(self, examples: Examples, not_trained_on: bool = False) -> Score:
        y, answers = examples.y, self._answers(self._outputs(examples))
        if isinstance(self.target, Values):
            return replace(Score.of_values(y, answers), not_trained_on=not_trained_on)
        if new := int((y < 0).sum()):
            warnings.warn(
                f"counted as wrong: {counted(new, 'row')} with a label that training did not have", stacklevel=3
            )
        return Score(len(y), y, answers, accuracy=float(np.mean(answers == y)), not_trained_on=not_trained_on)

    # Files

    def attach(self) -> Network:
        """Store the rest of the predictor in the network's attachments, so that saving it saves all. Return it."""
        description = {
            "inputs": self.encoder.describe(),
            "target": self.target.describe(),
            "recipe": self.recipe and asdict(self.recipe),
            "seen": [record.describe() for record in self.seen],
            "epochs": self.epochs,
            "tested": self.tested and self.tested.describe(),
        }
        tensors = {f"trained.{index}": record.trained for index, record in enumerate(self.seen)}
        tensors |= {"tested": self.tested.trained} if self.tested else {}
        tensors |= {} if self.bounds is None else {"bounds": self.bounds}
        self.network.attachments[_ATTACHMENT] = model_file.Contents(description, tensors)
        return self.network

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, which replaces any at `path` only once it is complete."""
        self.attach().save(path)

    def to_onnx(self, path: str | os.PathLike[str] | None = None) -> Any:
        """An `onnx.ModelProto` that holds the preprocessing too. It is also written to `path`, if there is one."""
        require("onnx", "exporting a model")
        from gpubp.tabular.onnx_graph import build

        model = build(self.network, self.encoder, self.target)
        if path is not None:
            model_file.write_atomically(path, model.SerializeToString())
        return model

    @staticmethod
    def load(
        path: str | os.PathLike[str], device: str = "auto", *, threads: int | None = None, autotune: bool = False
    ) -> Predictor:
        """Open any model file. One from `Network.save` takes plain arrays, and its classes are 0, 1, 2 and so on."""
        contents = model_file.read(path)
        net = Network._from_contents(contents, path, device, "fused", threads, autotune)
        n_in, n_out = net.layers[0], net.layers[-1]
        if _ATTACHMENT not in net.attachments:
            values = net.cost.targets in ("any", "count")
            plain = Values("y", (0.0,) * n_out, (1.0,) * n_out) if values else Classes("y", tuple(range(max(2, n_out))))
            return Predictor(net, MatrixEncoder(n_in), plain)
        with blaming(path):
            description, tensors = net.attachments[_ATTACHMENT]
            kind = TableEncoder if description["inputs"]["kind"] == "table" else MatrixEncoder
            encoder, goal = kind.restore(description["inputs"]), target.restore(description["target"])
            seen = tuple(Seen.restore(record, tensors[f"trained.{i}"]) for i, record in enumerate(description["seen"]))
            tested = Seen.restore(description["tested"], tensors["tested"]) if "tested" in tensors else None
            recipe = description["recipe"] and Recipe(**checked(dict(description["recipe"])))
            if encoder.width != n_in or n_out not in (goal.width, 1 if goal.width == 2 else None):
                raise ValueError("its columns or labels do not fit its network")
            reach, columns = tensors.get("bounds"), len(encoder.features) if isinstance(encoder, TableEncoder) else n_in
            if reach is not None and reach.shape not in ((2, 1), (2, columns)):
                raise ValueError("its bounds do not fit its columns")
            epochs = None if description.get("epochs") is None else whole("epochs", description["epochs"], 0)
            from_checkpoint = "run" in contents.description
            return Predictor(net, encoder, goal, recipe, seen, None, tested, reach, from_checkpoint, epochs)


def rows_with_target(name: str, present: HostArray) -> HostArray:
    rows = np.arange(len(present), dtype=np.int32)[present]
    if not len(rows):
        raise ValueError(f"no row has a value of the target, {quoted(name)}")
    if len(rows) < len(present):
        warnings.warn(
            f"left out {counted(len(present) - len(rows), 'row')} without a value of {quoted(name)}", stacklevel=4
        )
    return rows
