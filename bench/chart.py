"""The chart of the named workloads."""

from pathlib import Path
from typing import Any

from bench import peers
from bench.race import Row
from gpubp.benchmark.chart import new_figure, save, tidy

_COLOURS = {"gpubp": "#0072b2", "jax": "#e69f00", "torch": "#cc79a7", "sklearn": "#999999"}
_LABEL = 0.6  # about the width of a figure, which a target's mark must not cross
_BAR = 0.2


def draw(rows: list[Row], machine: dict[str, Any], path: Path) -> None:
    """Each library's best speed over that of the fastest peer, with the target as a tick."""
    figure = new_figure(8, 1.3 + 0.62 * len(rows))
    axes, legend = figure.subplots(), {}
    for place, row in enumerate(rows):
        best = row["times"][row["best_peer"]]["median"]
        for lane, (library, colour) in enumerate(_COLOURS.items()):
            times = [figures["median"] for name, figures in row["times"].items() if peers.library(name) == library]
            if times:
                y = place + (lane - 1.5) * _BAR
                legend[peers.TITLES[library]] = axes.barh(y, best / min(times), 0.9 * _BAR, color=colour)
        y = place - 1.5 * _BAR
        (target,) = axes.plot(row["target"], y, "k|", markersize=13, markeredgewidth=1.5)
        spot = row["target"] if 0 < row["target"] - row["speedup"] < _LABEL else row["speedup"], y
        axes.annotate(f"{row['speedup']:.2f}x", spot, (5, 0), textcoords="offset points", va="center", weight="bold")
    axes.axvline(1, color="#555555", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [f"{row['workload']}\n{row['layers']}, batch {row['batch']}" for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.6)
    axes.margins(x=0.12)
    axes.set_xlabel("Training speed, with the fastest peer as 1")
    figure.legend([*legend.values(), target], [*legend, "target"], loc="outside lower center", ncols=5, frameon=False)
    tidy(axes, "x")
    save(figure, f"float32 on {machine['cores']} cores of {machine['cpu']}", path)
