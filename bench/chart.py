"""The chart of the named workloads."""

from pathlib import Path
from typing import Any

from bench import peers, runs, workloads
from bench.record import Record
from bench.runs import Series
from gpubp.benchmark.chart import new_figure, save, tidy

_COLOURS = {"gpubp": "#0072b2", "jax": "#e69f00", "torch": "#cc79a7", "sklearn": "#999999"}
_LABEL = 0.6  # about the width of a figure, which a target's mark must not cross
_BAR = 0.2


def _bars(axes: Any, place: int, race: Series) -> dict[str, Any]:
    """One workload's. Returns what the legend names."""
    best, legend = race.median(lambda row: row["times"][row["best_peer"]]), {}
    for lane, (library, colour) in enumerate(_COLOURS.items()):
        if seconds := race.seconds(library):
            speed = race.speedup if library == "gpubp" else best / seconds
            legend[peers.TITLES[library]] = axes.barh(place + (lane - 1.5) * _BAR, speed, 0.9 * _BAR, color=colour)
    y, target = place - 1.5 * _BAR, race.last["target"]
    (legend["target"],) = axes.plot(target, y, "k|", markersize=13, markeredgewidth=1.5)
    spot = target if 0 < target - race.speedup < _LABEL else race.speedup, y
    axes.annotate(f"{race.speedup:.2f}x", spot, (5, 0), textcoords="offset points", va="center", weight="bold")
    return legend


def draw(records: dict[str, Record], path: Path) -> None:
    """Each library's best speed over that of the fastest peer, with the target as a tick, by instruction set."""
    races = runs.side_by_side(records, *workloads.CPU)
    figure, legend = new_figure(4.5 + 3 * len(records), 1.6 + 0.62 * len(races)), dict[str, Any]()
    grid = figure.subplots(1, len(records), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (title, record) in zip(grid, records.items(), strict=True):
        for place, race in enumerate(races):
            if title in race and race[title].speedup:
                legend |= _bars(axes, place, race[title].raced)
        axes.axvline(1, color="#555555", linewidth=0.8)
        axes.margins(x=0.18)
        axes.set_title("{}, on {cores} cores of {cpu}".format(title, **record.contents["machine"]))
        axes.set_xlabel("Speed, with the fastest peer as 1")
        tidy(axes, "x")
    if legend:
        about = (next(iter(race.values())).last for race in races)
        grid[0].set_yticks(range(len(races)), ["{workload}\n{layers}, batch {batch}".format(**row) for row in about])
        grid[0].set_ylim(len(races) - 0.5, -0.6)
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=5, frameon=False)
        save(figure, "A training step in float32", path)
