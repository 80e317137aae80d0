"""The charts of `gpubp bench`."""

import os
from collections.abc import Sequence
from typing import Any

from gpubp.benchmark.survey import Entrant, Result
from gpubp.extras import require

_PALETTE = ("#0072b2", "#009e73", "#d55e00", "#e69f00", "#cc79a7", "#56b4e9", "#000000", "#999999")  # Okabe and Ito


def new_figure(width: float, height: float) -> Any:
    return require("matplotlib.figure", "A chart").Figure((width, height), dpi=130, layout="constrained")


def tidy(axes: Any, grid: str) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis=grid, color="#e4e4e4")
    axes.set_axisbelow(True)


def _styles(results: Sequence[Result]) -> dict[Entrant, dict[str, Any]]:
    """A colour for each device and precision. The array engine is the paler and dashed form of it."""
    field = sorted({result.entrant for result in results}, key=lambda e: (e.device, e.engine != "fused", e.precision))
    pairs = list(dict.fromkeys((entrant.device, entrant.precision) for entrant in field))
    return {
        entrant: {
            "color": _PALETTE[pairs.index((entrant.device, entrant.precision)) % len(_PALETTE)],
            "alpha": 1 if entrant.engine == "fused" else 0.55,
            "linestyle": "-" if entrant.engine == "fused" else "--",
            "label": str(entrant),
        }
        for entrant in field
    }


def draw_survey(results: Sequence[Result], title: str, path: str | os.PathLike[str]) -> None:
    """Rows per second: by width in a panel for each batch size, by batch size, or as bars for one workload."""
    from matplotlib.ticker import EngFormatter, NullLocator

    styles, count = _styles(results), EngFormatter(places=None, sep="")
    by_width = len({result.workload.layers for result in results}) > 1
    batches = sorted({result.workload.batch for result in results})
    if not by_width and len(batches) == 1:
        figure = new_figure(7.5, 1.7 + 0.36 * len(results))
        axes = figure.subplots()
        for entrant, style in styles.items():
            speed = next(result.rows_per_second for result in results if result.entrant == entrant)
            axes.bar_label(axes.barh(str(entrant), speed, **style), [f"{speed:,.0f}"], padding=4)
        axes.set(xlabel="Rows trained per second", title=f"{results[0].workload.shape}, batch {batches[0]}")
        axes.xaxis.set_major_formatter(count)
        axes.invert_yaxis()
        axes.margins(x=0.15)
        tidy(axes, "x")
    else:
        panels = batches if by_width else [0]
        figure = new_figure(max(7.5, 3.2 * len(panels)), 4.2 + 0.1 * len(styles))
        grid, lines = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0], {}

        def size(result: Result) -> int:
            return result.workload.layers[0] if by_width else result.workload.batch

        sizes = sorted(set(map(size, results)))
        for axes, batch in zip(grid, panels, strict=True):
            for entrant, style in styles.items():
                own = sorted((r for r in results if r.entrant == entrant and batch in (0, r.workload.batch)), key=size)
                (lines[entrant],) = axes.loglog(
                    [*map(size, own)], [r.rows_per_second for r in own], marker="o", **style
                )
            axes.set_title(f"batch {batch}" if by_width else results[0].workload.shape)
            axes.set_xlabel("Width w of a w-w-w-10 network" if by_width else "Batch size")
            tidy(axes, "y")
        grid[0].set_xticks(sizes, map(str, sizes))
        grid[0].xaxis.set_minor_locator(NullLocator())
        low, high = grid[0].get_ylim()
        grid[0].yaxis.set_major_formatter(count)
        grid[0].yaxis.set_minor_formatter(lambda y, _: count(y) if high < 30 * low and f"{y:e}"[0] in "235" else "")
        grid[0].set_ylabel("Rows trained per second")
        figure.legend(handles=lines.values(), loc="outside lower center", ncols=2 + len(panels) // 2 * 2, frameon=False)
    figure.suptitle(title)
    figure.savefig(path)
