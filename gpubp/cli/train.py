"""`gpubp train`."""

import argparse
import json
import sys
from dataclasses import fields
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from gpubp.activations import ACTIVATIONS
from gpubp.cli import files, options
from gpubp.costs import COSTS
from gpubp.devices import PRECISIONS
from gpubp.errors import DivergenceError
from gpubp.predictor import charts
from gpubp.predictor.predictor import Predictor
from gpubp.predictor.recipe import OPTIMIZERS, Recipe
from gpubp.predictor.report import Report
from gpubp.predictor.target import TASKS
from gpubp.predictor.training import train


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", nargs="?", default="digits", metavar="DATA", help=f"{files.DATA} (default: digits)")
    add("--target", metavar="COLUMN", help="a name, or a position from 0 (default: -1, the last column)")
    add("--task", choices=TASKS, help="default: inferred from the target")
    add("--test", metavar="DATA", help="rows to score on, instead of holding some out")
    add("--holdout", type=options.number(1), metavar="SHARE", help="of the rows to score on (default: 0.2)")
    add("--out", metavar="MODEL", help="default: model.safetensors, or model-2.safetensors if that exists, and so on")
    add("--resume", action="store_true", help="finish an interrupted run, or else train MODEL further")
    add("--plot", metavar="FILE", help="draw the learning curves and the test results (.png, .svg or .pdf)")
    options.add_json(parser)
    options.add_device(parser)
    add("--threads", type=options.whole(), metavar="N", help="the most CPU threads to use")
    add("--seed", type=options.whole(0), default=0, metavar="N", help="default: 0")
    add = parser.add_argument_group("the network and its training (defaults follow the size of the data)").add_argument
    hidden = [name for name in ACTIVATIONS if name != "softmax"]
    add("--hidden", type=_hidden, metavar="256,128", help="the hidden layers' widths, or none")
    add("--activation", choices=hidden, metavar="NAME", help=", ".join(hidden))
    add("--cost", choices=COSTS, metavar="NAME", help=", ".join(COSTS))
    add("--optimizer", choices=OPTIMIZERS, metavar="NAME", help=", ".join(OPTIMIZERS))
    add("--lr", "--rate", "--learning-rate", type=options.number(), metavar="X", help="the peak learning rate")
    add("--weight-decay", type=options.number(), metavar="X", help="of adamw")
    add("--batch-size", type=options.whole(), metavar="N")
    add("--epochs", type=options.whole(), metavar="N")
    add("--patience", type=options.whole(0), metavar="N", help="stop after N epochs with no gain; 0 never does")
    add("--l2", type=options.number(), metavar="X", help="adds X / (2 rows) times the squared weights to the cost")
    add("--dropout", type=options.number(1), metavar="X")
    add("--precision", choices=PRECISIONS, metavar="NAME", help=", ".join(PRECISIONS))
    add = parser.add_argument_group("a table's columns (each takes a list, such as a,b)").add_argument
    for flag, use in (
        ("--ignore", "leave out"),
        ("--categories", "read as categories"),
        ("--numbers", "read as numbers"),
    ):
        add(flag, action="append", default=[], metavar="COLUMNS", help=f"columns to {use}")
    files.add_reading(parser)


def _hidden(text: str) -> tuple[int, ...]:
    return () if text == "none" else options.widths(text)


def run(args: argparse.Namespace) -> None:
    if args.test and args.holdout:
        args.usage_error("--holdout has no use with --test")
    out = args.out or _default_model(args.resume)
    partial_run = Path(f"{out}.partial")
    files.check_output(out, args.data, args.test)
    _check_is_model(Path(out))
    if args.plot:
        files.check_output(args.plot, args.data, args.test, out)
        charts.check(args.plot)
    earlier = None
    if args.resume:
        if not (partial_run.exists() or Path(out).exists()):
            raise ValueError(f"there is no {out} to resume; name the model with --out")
        earlier = Predictor.load(partial_run if partial_run.exists() else out, args.device, threads=args.threads)
    say = partial(print, file=sys.stderr if args.json else sys.stdout, flush=True)
    settings = {name: getattr(args, name) for name in ("task", "test", "holdout", "seed", "device", "threads")}
    settings |= {setting.name: getattr(args, setting.name) for setting in fields(Recipe)} | files.reading(args)
    settings |= {name: files.columns(getattr(args, name)) for name in ("ignore", "categories", "numbers")}
    try:
        predictor = train(
            args.data,
            args.target,
            resume=earlier,
            checkpoint=partial_run,
            curves=bool(args.plot),
            verbose=say,
            **settings,
        )
    except DivergenceError:
        partial_run.unlink(missing_ok=True)
        raise
    predictor.save(out)
    partial_run.unlink(missing_ok=True)
    say(f"Model: {out}")
    assert predictor.report
    if args.plot:
        charts.draw(args.plot, predictor.target, predictor.report.score, predictor.report)
        say(f"Chart: {args.plot}")
    if args.json:
        print(json.dumps(_summary(predictor, predictor.report, out)))


def _default_model(resume: bool) -> str:
    """A name that is free; or, to resume, the latest."""
    latest = "model.safetensors"
    for number in count(1):
        name = "model.safetensors" if number == 1 else f"model-{number}.safetensors"
        if not Path(name).exists():
            break
        latest = name
    return latest if resume and not Path(f"{name}.partial").exists() else name


def _check_is_model(path: Path) -> None:
    if path.exists():
        with path.open("rb") as file:
            head = file.read(9)
        if head and head[7:] != b"\0{" and path.suffix != ".safetensors":
            raise ValueError(f"{path} exists and is not a model, so it will not be replaced; choose another --out")


def _summary(predictor: Predictor, report: Report, out: str) -> dict[str, Any]:
    net, metric = predictor.network, "accuracy" if predictor.task == "classification" else "r2"
    return {
        "task": predictor.task,
        "target": predictor.target.name,
        **(report.score.to_dict() if report.score else {metric: None}),
        "rows": report.rows,
        "epochs": len(report.history.cost),
        "total_epochs": net.epochs,
        "seconds": report.seconds,
        "model": out,
        "device": net.device,
        "layers": net.layers,
        "settings": predictor.recipe.given() | {"precision": net.precision, "seed": net.seed},
        "classes": getattr(predictor.target, "labels", None),
        "columns": [{"name": column.name, "use": column.use, "detail": column.detail} for column in report.columns],
        "history": report.history.to_dict(),
    }
