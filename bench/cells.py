"""Medians over the CPU benchmark's runs, as the cells of a table."""

import statistics
from collections.abc import Callable, Mapping, Sequence

from bench import peers
from bench.blocks import faults
from bench.runs import RUNS, Series
from gpubp.benchmark.timing import duration


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def ranged(values: Sequence[float], show: Callable[[float], str] = "{:.2f}x".format) -> str:
    """The median and its range, and how many runs there were if too few."""
    notes = [f"{show(min(values))} to {show(max(values))}"] if len(values) > 1 else []
    notes += [f"only {plural(len(values), 'run')}"] if len(values) < RUNS else []
    return f"{show(statistics.median(values))} ({', '.join(notes)})" if values else ""


def library_time(race: Series, library: str) -> str:
    held, unheld = race.seconds(library), race.seconds(library, unheld=True)
    return "; ".join(([duration(held)] if held else []) + ([f"{duration(unheld)} not held"] if unheld else []))


def best_peer(race: Series) -> str:
    if not (raced := race.raced).rows:
        return ""
    names = dict.fromkeys(
        peers.TITLES[peers.library(row["best_peer"])] + ", not held" * (row["best_peer"] in row.get("unheld", ()))
        for row in raced.rows
    )
    return f"{duration(raced.median(lambda row: row['times'][row['best_peer']]))} ({' or '.join(names)})"


def speedup(race: Series) -> str:
    return ranged(race.values("speedup")) + faults(*race.rows)


def met(outcomes: Mapping[str, bool], runs: int) -> str:
    """`outcomes` says, for each instruction set, whether the median reaches the target. `runs` is the fewest."""
    missed = [title for title, reached in outcomes.items() if not reached]
    verdict = "**no**" + f" on {' and '.join(missed)}" * (len(missed) < len(outcomes)) if missed else "yes"
    return verdict + ", provisionally" * (runs < RUNS)
