"""The charts of `gpubp bench`."""

import io
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from gpubp import model_file
from gpubp.benchmark.entrants import Entrant, Skipped
from gpubp.benchmark.fusion import KernelResult
from gpubp.benchmark.survey import Result
from gpubp.benchmark.workload import Workload
from gpubp.extras import require

_PALETTE = ("#0072b2", "#009e73", "#d55e00", "#e69f00", "#cc79a7", "#56b4e9", "#000000", "#999999")  # Okabe and Ito
_FUSED = "fused: gpubp's own kernels, each a matmul with the arithmetic around it"
_ARRAY = "array: the same equations as separate NumPy or CuPy calls"
_MISSING = "no figure: out of time or memory, diverging, or too unsteady to time"
_STRIP = 0.04  # the height, as a share of a panel's, of one entrant's marks for missing figures

Styles = dict[Entrant, dict[str, Any]]


def new_figure(width: float, height: float) -> Any:
    return require("matplotlib.figure", "A chart").Figure((width, height), layout="constrained")


def tidy(axes: Any, grid: str) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis=grid, color="#e4e4e4")
    axes.set_axisbelow(True)


def save(figure: Any, title: str, path: str | os.PathLike[str]) -> None:
    figure.suptitle(title, wrap=True, weight="bold")
    image = io.BytesIO()
    figure.savefig(image, format=Path(path).suffix[1:].lower(), dpi=130)
    model_file.write_atomically(path, image.getvalue())


def _explain(figure: Any, legend: Mapping[Entrant, Any], columns: int, notes: Sequence[str]) -> None:
    """The legend, under a title that says what its words mean."""
    if legend:
        title = {"title": "\n".join(notes), "title_fontsize": 9}
        figure.legend(handles=legend.values(), loc="outside lower center", ncols=columns, frameon=False, **title)
    else:
        figure.supxlabel("\n".join(notes), fontsize=9)
    figure.set_figheight(figure.get_figheight() + 0.18 * len(notes))


def _styles(results: Sequence[Result | KernelResult | Skipped]) -> Styles:
    """A colour for each device and precision. The array engine is the paler form of it."""
    field = sorted({result.entrant for result in results}, key=lambda entrant: entrant.rank)
    pairs = list(dict.fromkeys((entrant.device, entrant.precision) for entrant in field))
    return {
        entrant: {
            "color": _PALETTE[pairs.index((entrant.device, entrant.precision)) % len(_PALETTE)],
            "alpha": 1 if entrant.engine == "fused" else 0.5,
            "label": str(entrant),
        }
        for entrant in field
    }


def _count(value: float, position: object = None) -> str:
    unit, size = ("G", 1e9) if value >= 1e9 else ("M", 1e6) if value >= 1e6 else ("k", 1e3) if value >= 1e3 else ("", 1)
    return f"{value / size:g}{unit}"


def _bars(results: Sequence[Result], missing: Sequence[Skipped]) -> Any:
    styles = _styles([*results, *missing])
    figure = new_figure(7.5, 1.7 + 0.36 * len(styles))
    axes, speeds = figure.subplots(), {result.entrant: result.rows_per_second for result in results}
    for entrant, style in styles.items():
        label = f"{speeds[entrant]:,.0f}" if entrant in speeds else "no figure"
        axes.bar_label(axes.barh(str(entrant), speeds.get(entrant, 0), **style), [label], padding=4)
    axes.set(xlabel="Rows trained per second", title=str((results or missing)[0].workload))
    axes.xaxis.set_major_formatter(_count)
    axes.invert_yaxis()
    axes.set_xlim(0, 1.15 * max(speeds.values(), default=1))
    tidy(axes, "x")
    _explain(figure, {}, 1, [_FUSED, _ARRAY] + [_MISSING] * bool(missing))
    return figure


def _curves(panels: dict[str, list[Result | Skipped]], size: Callable[[Workload], int], label: str) -> Any:
    """A missing figure is a cross, in a strip under the curves."""
    lines = [line for panel in panels.values() for line in panel]
    styles, sizes, legend = _styles(lines), sorted({size(line.workload) for line in lines}), {}
    lanes = list(_styles([line for line in lines if isinstance(line, Skipped)]))
    figure = new_figure(max(7.5, 3.2 * len(panels)), 4.2 + 0.1 * len(styles))
    grid = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (title, panel) in zip(grid, panels.items(), strict=True):
        for entrant, style in styles.items():
            own = [line for line in panel if line.entrant == entrant]
            speeds = {size(line.workload): line.rows_per_second for line in own if isinstance(line, Result)}
            curve, dashes = [speeds.get(x, math.nan) for x in sizes], "o-" if entrant.engine == "fused" else "o--"
            (legend[entrant],) = axes.plot(sizes, curve, dashes, markersize=4, **style)
            if gaps := [size(line.workload) for line in own if isinstance(line, Skipped)]:
                height = _STRIP * (len(lanes) - lanes.index(entrant) - 0.3)
                axes.plot(gaps, [height] * len(gaps), "x", transform=axes.get_xaxis_transform(), mew=2, **style)
        if lanes:
            top = _STRIP * (len(lanes) + 0.3)
            axes.fill_between([0, 1], 0, top, transform=axes.transAxes, color="#eeeeee", zorder=1)
        axes.set(title=title, xlabel=label)
        tidy(axes, "y")
    first = grid[0]
    measured = [line.rows_per_second for line in lines if isinstance(line, Result)] or [1.0]
    low, high = min(measured) / 1.5, max(measured) * 1.3
    low /= (high / low) ** (_STRIP * len(lanes) / (1 - _STRIP * len(lanes)))
    first.set(xlim=(sizes[0] / 1.25, sizes[-1] * 1.25), ylim=(low, high))
    first.set(xscale="log", yscale="log")
    first.set_xticks(sizes, map(str, sizes))
    first.set_xticks([], minor=True)
    first.set_ylabel("Rows trained per second")
    first.yaxis.set_major_formatter(_count)
    first.yaxis.set_minor_formatter(lambda y, _: _count(y) if high < 30 * low and _count(y)[0] in "235" else "")
    notes = [_FUSED, _ARRAY] + [f"\N{MULTIPLICATION SIGN} {_MISSING}"] * bool(lanes)
    _explain(figure, legend, min(5, 1 + len(panels)), notes)
    return figure


def of_steps(results: Sequence[Result], missing: Sequence[Skipped] = ()) -> Any:
    """Rows per second: by width in a panel for each batch size, by batch size, or as bars for one workload."""
    lines: list[Result | Skipped] = [*results, *missing]
    batches = sorted({line.workload.batch for line in lines})
    if len({line.workload.layers for line in lines}) > 1:
        panels = {f"batch {batch}": [line for line in lines if line.workload.batch == batch] for batch in batches}
        return _curves(panels, lambda workload: workload.layers[0], "Width w of a w-w-w-10 network")
    if len(batches) > 1:
        return _curves({lines[0].workload.shape: lines}, lambda workload: workload.batch, "Batch size")
    return _bars(results, missing)


def of_kernels(results: Sequence[KernelResult], missing: Sequence[Skipped] = ()) -> Any:
    """Each fused kernel's speed over that of its unfused form, in a panel for each workload."""
    lines: list[KernelResult | Skipped] = [*results, *missing]
    styles, legend = _styles(lines), {}
    titles = list(dict.fromkeys(str(line.workload) for line in sorted(lines, key=lambda line: line.workload.flop)))
    names = list(dict.fromkeys(result.name for result in results))
    figure = new_figure(max(7.5, 3.6 * len(titles)), 2 + len(names) * (0.15 + 0.2 * len(styles)))
    grid, thickness = figure.subplots(1, len(titles), sharex=True, sharey=True, squeeze=False)[0], 0.8 / len(styles)
    for result in results:
        axes, lane = grid[titles.index(str(result.workload))], list(styles).index(result.entrant)
        y = names.index(result.name) - 0.4 + (lane + 0.5) * thickness
        legend[result.entrant] = axes.barh(y, result.speedup - 1, 0.9 * thickness, left=1, **styles[result.entrant])
        axes.bar_label(legend[result.entrant], [f"{result.speedup:.1f}x"], padding=3, fontsize=9)
    for axes, title in zip(grid, titles, strict=True):
        absent = dict.fromkeys(f"\nno figure: {line.entrant}" for line in missing if str(line.workload) == title)
        axes.set(title=title, xlabel="Speed, with the unfused form as 1" + "".join(absent))
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(_count)
        axes.axvline(1, color="#555555", linewidth=0.8)
        axes.margins(x=0.15)
        tidy(axes, "x")
    grid[0].set_yticks(range(len(names)), names)
    grid[0].invert_yaxis()
    _explain(figure, legend, 3, [_FUSED, _ARRAY.replace("array", "unfused")] + [_MISSING] * bool(missing))
    return figure
