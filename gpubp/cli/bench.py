"""`gpubp bench`."""

import argparse
import json
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gpubp import devices
from gpubp.activations import ACTIVATIONS
from gpubp.benchmark import chart, entrants, fusion, hardware, load, machine, printing, survey
from gpubp.benchmark.entrants import Skipped
from gpubp.benchmark.fusion import KernelResult
from gpubp.benchmark.survey import Result
from gpubp.benchmark.workload import Workload
from gpubp.blueprint import Blueprint
from gpubp.cli import charts, files, launch, options
from gpubp.costs import COSTS
from gpubp.optimizers import SGD, Adam, AdamW, RMSprop

_WIDTHS, _BATCHES = (16, 64, 256, 1024), (32, 256, 2048)
_KERNEL_LAYERS, _KERNEL_BATCHES = (784, 256, 128, 10), (128, 1024)
_TIMED_SHARE, _PLOT_SECONDS = 0.9, 1.5  # the rest of --seconds is for starting, and for the last workload's overrun
_OPTIMIZERS = {"adam": Adam(), "adamw": AdamW(), "sgd": SGD(1e-3), "rmsprop": RMSprop(1e-4)}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--layers", type=options.widths, metavar="784,256,10", help="default: w,w,w,10 for w from 16 to 1024")
    add("--batch-size", type=options.widths, metavar="N", help="one size or a list (default: 32,256,2048)")
    hidden = [name for name in ACTIVATIONS if name != "softmax"]
    add("--activation", choices=hidden, default="relu", metavar="NAME", help=f"{', '.join(hidden)} (default: relu)")
    add("--cost", choices=COSTS, metavar="NAME", help=f"{', '.join(COSTS)} (default: to suit the outputs)")
    add("--optimizer", choices=_OPTIMIZERS, default="adam", metavar="NAME", help=", ".join(_OPTIMIZERS))
    add("--precision", choices=devices.PRECISIONS, nargs="+", metavar="NAME", help="default: all that a device has")
    options.add_device(parser)
    add("--kernels", action="store_true", help="time the delta and gradient kernels, fused against unfused")
    add("--seconds", type=options.number(), default=40, help="leave out what would not fit in this time (default: 40)")
    add("--plot", metavar="FILE", help="draw the results (.png, .svg or .pdf)")
    options.add_json(parser)


def _workloads(args: argparse.Namespace) -> list[Workload]:
    shapes = [_KERNEL_LAYERS] if args.kernels else [(width, width, width, 10) for width in _WIDTHS]
    shapes = [args.layers] if args.layers else shapes
    batches = set(args.batch_size or (_KERNEL_BATCHES if args.kernels else _BATCHES))
    cost = args.cost or ("quadratic" if shapes[0][-1] == 1 else "log_likelihood")
    try:
        Blueprint.checked(shapes[0], args.activation, cost, None, "float32", 0)
    except ValueError as error:
        args.usage_error(str(error))
    formulas = args.activation, cost, _OPTIMIZERS[args.optimizer]
    return [Workload(layers, batch, 1, *formulas) for layers in shapes for batch in batches]


def _gpus(choice: str) -> tuple[list[str], str | None]:
    """Those to time, or why there is none."""
    if choice == "auto":
        return hardware.gpus()
    return [] if choice == "cpu" else [devices.resolve(choice)], None


def _plot(
    path: str, results: Sequence[printing.Measured], skipped: Sequence[Skipped], gpus: Sequence[str], busy: bool
) -> None:
    missing = [*skipped, *(Skipped(r.entrant, r.workload, "unsteady") for r in results if not r.steady)]
    steps = [result for result in results if isinstance(result, Result) and result.steady]
    kernels = [result for result in results if isinstance(result, KernelResult) and result.steady]
    figure = chart.of_steps(steps, missing) if isinstance(results[0], Result) else chart.of_kernels(kernels, missing)
    title = "; ".join([f"{machine.cores()} cores of {machine.cpu_name()}", *dict.fromkeys(gpus)])
    chart.save(figure, f"gpubp on {title}" + "\nThe machine was busy, so these speeds are too low" * busy, path)


def run(args: argparse.Namespace) -> None:
    deadline = time.perf_counter() + _TIMED_SHARE * args.seconds - _PLOT_SECONDS * bool(args.plot)
    workloads, say = _workloads(args), partial(launch.show, file=sys.stderr if args.json else sys.stdout)
    if args.plot:
        files.check_output(args.plot)
        charts.check(args.plot)
    gpus, why_none = _gpus(args.device)
    here = machine.describe() | {"gpus": {gpu: devices.gpu(gpu).name for gpu in gpus}}
    say(machine.summary(here))
    if why_none:
        say(f"No GPU can be used, so only the CPU is timed: {why_none}")
    field = entrants.field(["cpu", *gpus], args.precision or devices.PRECISIONS)
    field = [entrant for entrant in field if entrant.engine == "fused" or not args.kernels]
    busy, ceilings = load.busy(), printing.ceilings(field)
    idle_ceilings = not (busy := busy or load.busy())
    say(printing.BUSY if busy else printing.ceilings_line(field))

    results: list[printing.Measured] = []
    skipped: list[Skipped] = []
    entries: list[dict[str, Any]] = []
    measure: Callable[..., Sequence[printing.Measured]] = fusion.measure if args.kernels else survey.measure
    for outcome in entrants.within(deadline, workloads, field, measure):
        shares = idle_ceilings and not outcome.busy
        say(f"\n{printing.table([*outcome.results, *outcome.skipped], args.kernels, bool(gpus), shares)}")
        if outcome.busy:
            say("  (timed on a busy machine)")
        results += outcome.results
        skipped += outcome.skipped
        entries += [printing.as_json(result, shares) | {"busy": outcome.busy} for result in outcome.results]
        busy |= outcome.busy
    if not results:
        raise ValueError(f"nothing was timed, as {skipped[0].reason}")
    verdicts = survey.verdicts([result for result in results if isinstance(result, Result) and result.steady])
    if verdicts:
        say("", *map(printing.verdict_line, verdicts))
    if busy:
        say("", f"{printing.BUSY} Run this again when it is idle.")

    if args.plot:
        _plot(args.plot, results, skipped, list(here["gpus"].values()), busy)
        say(f"\nChart: {args.plot}")
    if args.json:
        summary: dict[str, Any] = {
            "machine": here,
            "no_gpu": why_none,
            "busy": busy,
            "ceilings": ceilings if idle_ceilings else None,
        }
        summary |= {"activation": args.activation, "cost": workloads[0].cost, "optimizer": args.optimizer}
        summary["results"] = entries
        lists: dict[str, Sequence[Any]] = {"skipped": skipped, "verdicts": verdicts}
        print(json.dumps(summary | {name: [*map(printing.as_json, lines)] for name, lines in lists.items()}))
    if wrong := sorted({str(result.entrant) for result in results if not result.entrant.agrees(result.gap)}):
        raise ValueError(f"the costs of {', '.join(wrong)} differ from the others'; run gpubp check")
