"""Training an earlier model further. A setting that conflicts with the model is refused, never ignored."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from gpubp.network import Network
from gpubp.tabular import preparation, recipe
from gpubp.tabular.columns.table import counted, find_column, quoted
from gpubp.tabular.matrix import MatrixEncoder
from gpubp.tabular.predictor import Predictor
from gpubp.tabular.readers import Arrays, TableOrArrays
from gpubp.training import checkpoints
from gpubp.training.checkpoints import Checkpoint


def unfinished_run(earlier: Predictor, checkpoint: str | os.PathLike[str] | None) -> Checkpoint | None:
    """The run in `checkpoint`, if `earlier` was loaded from it. A file that is no checkpoint of its network raises."""
    net = earlier.network
    run = checkpoints.to_resume(checkpoint, net._blueprint, None) if checkpoint else None
    if run is None or not earlier.from_checkpoint:
        return None
    kept = run.state.slots[0] if run.best is None else run.best
    return run if np.array_equal(kept, net._state().slots[0]) else None


def check_columns(
    earlier: Predictor, data: TableOrArrays, target: str | int | None, uses: Mapping[str, Sequence[str | int]]
) -> None:
    """Refuse a target, or a use of a column, that is not the model's."""
    encoder = earlier.encoder
    if isinstance(encoder, MatrixEncoder):
        preparation.refuse_uses(uses)
        if target is not None and isinstance(data, Arrays) and data.alone:
            _require("target column", encoder.target_column, preparation.target_column(data.x.shape[1], target))
        elif isinstance(data, Arrays) and not data.named:
            preparation.warn_if_unused(target)
        return

    def named(column: str | int) -> str | int:
        position = find_column(encoder.names, column)
        return column if position is None else encoder.names[position]

    if target is not None:
        _require("target", earlier.target.name, named(target))
    kinds = {feature.name: feature.kind for feature in encoder.features}
    kinds |= {earlier.target.name: "category" if earlier.task == "classification" else "number", **dict(encoder.forced)}
    for use, columns in uses.items():
        for name in map(named, columns):
            if name not in encoder.names:
                raise ValueError(f"the model to resume has no column {quoted(name)}")
            _require(f"column {quoted(name)} as", kinds.get(str(name), "left out"), use)


def resumed(
    earlier: Predictor, asked: Mapping[str, Any], rows: int, run: Checkpoint | None, **placement: Any
) -> Predictor:
    """A copy of `earlier` to train further. `asked` holds the requested recipe settings, task and seed."""
    net, before = earlier.network, earlier.recipe
    fixed: dict[str, Any] = {
        "hidden": net.layers[1:-1],
        "cost": net.cost.name,
        "precision": before.precision if before else net.precision,
    }
    before = before or recipe.default_recipe(rows, net.layers[0], earlier.task, False)
    fixed["activation"] = net.activations[0].name if net.activations else before.activation
    for name, value in (fixed | {"task": earlier.task, "seed": net.seed}).items():
        _require(name, value, asked.get(name, value))
    settings = {name: asked[name] for name in recipe.SETTINGS if name in asked} | fixed
    if run:
        begun = asdict(before) | fixed
        for name in sorted(settings.keys() - {"epochs"}):
            if settings[name] != begun[name]:
                raise ValueError(
                    f"the unfinished run has the {name} {begun[name]!r}, not {settings[name]!r}; finish it first, or "
                    "train a new model"
                )
        if settings.get("epochs", before.epochs) < (done := len(run.history.cost)):
            raise ValueError(f"the run has trained {counted(done, 'epoch')} already, so epochs cannot be fewer")
        settings["patience"] = before.patience
    network = _copy(net, **placement)
    return replace(earlier, network=network, recipe=before.changed(settings), tested=None, from_checkpoint=False)


def _require(name: str, value: object, wanted: object) -> None:
    if wanted != value:
        raise ValueError(f"the model to resume has the {name} {value!r}, not {wanted!r}; that cannot change")


def _copy(net: Network, device: str, threads: int | None, autotune: bool) -> Network:
    """Copy the network. Arguments that are at their defaults keep the values of `net`."""
    if device == "auto" and not (net._gpu and net._any_gpu):
        device = net.device
    settings = device, net.engine, net._threads if threads is None else threads, autotune or net._autotune
    return Network._from_contents(net._state().to_contents(), "the model to resume", *settings)
