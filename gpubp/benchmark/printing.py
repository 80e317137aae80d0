"""The results of `gpubp bench`, as text and as JSON."""

from collections.abc import Sequence
from typing import Any

from gpubp.benchmark import hardware
from gpubp.benchmark.entrants import Entrant, Skipped
from gpubp.benchmark.fusion import KernelResult
from gpubp.benchmark.survey import Result, Verdict
from gpubp.benchmark.timing import Timing, amount, duration
from gpubp.benchmark.workload import Workload

Measured = Result | KernelResult

_STEP_COLUMNS = {"step": 14, "rows/s": 13, "GFLOP/s": 9, "of ceiling": 12, "memory": 10, "compile": 9, "transfer": 10}
_KERNEL_COLUMNS = {"kernel": 13, "fused": 15, "unfused": 15, "gain": 8, "GFLOP/s": 9, "of ceiling": 12}
_FIRST_COLUMN = 29

BUSY = "The machine is busy with other work, so times are too long and shares of a ceiling are left out."


def _ceiling(entrant: Entrant) -> float:
    return hardware.ceiling(entrant.device, entrant.precision)


def _figure(value: float) -> str:
    """Two digits at least, and never an exponent."""
    return f"{value:,.{0 if value >= 10 else 1 if value >= 1 else 2}f}"


def _rate(entrant: Entrant, flops: float, shares: bool) -> list[str]:
    return [_figure(flops / 1e9), f"{flops / _ceiling(entrant):.0%}" if shares else "-"]


def _cells(result: Measured, shares: bool) -> list[str]:
    if isinstance(result, KernelResult):
        rate = _rate(result.entrant, result.flop / result.fused.median, shares)
        return [result.name, str(result.fused), str(result.unfused), f"{result.speedup:.1f}x", *rate]
    speed = [str(result.step), f"{result.rows_per_second:,.0f}", *_rate(result.entrant, result.flops, shares)]
    transfer = "" if result.transfer is None else duration(result.transfer)
    return [*speed, amount(result.memory), f"{result.step.compile:.2f} s", transfer]


def table(lines: Sequence[Measured | Skipped], kernels: bool, transfers: bool, shares: bool) -> str:
    """One workload's results. `shares` is whether they and the ceilings were measured on an idle machine."""
    columns = dict(_KERNEL_COLUMNS if kernels else _STEP_COLUMNS)
    if not transfers:
        columns.pop("transfer", None)

    def aligned(first: object, cells: Sequence[str]) -> str:
        rest = (f" {cell:>{width - 1}}" for cell, width in zip(cells, columns.values(), strict=False))
        return f"{first!s:{_FIRST_COLUMN}}{''.join(rest)}".rstrip()

    title = str(lines[0].workload)
    text = [title, aligned("", list(columns))] if len(title) > _FIRST_COLUMN else [aligned(title, list(columns))]
    for line in sorted(lines, key=lambda line: line.entrant.rank):
        if isinstance(line, Skipped):
            text.append(aligned(f"  {line.entrant}", []) + f": not run, as {line.reason}")
        else:
            doubt = "" if line.entrant.agrees(line.gap) else f"  WRONG: its costs are off by {line.gap:.1%}"
            if line.steady:
                text.append(aligned(f"  {line.entrant}", _cells(line, shares)) + doubt)
            else:
                what = f"{line.entrant}, {line.name}" if isinstance(line, KernelResult) else line.entrant
                text.append(f"  {what}: no figure, as its turns were too unsteady{doubt}")
    return "\n".join(text)


def ceilings(entrants: Sequence[Entrant]) -> dict[str, float]:
    """Flop per second, by device and precision."""
    ranked = sorted(entrants, key=lambda entrant: entrant.rank)
    return {f"{entrant.device} {entrant.precision}": _ceiling(entrant) for entrant in ranked}


def ceilings_line(entrants: Sequence[Entrant]) -> str:
    rates = (f"{name} {_figure(flops / 1e9)}" for name, flops in ceilings(entrants).items())
    return f"Measured ceilings in GFLOP/s: {'; '.join(rates)}"


def verdict_line(verdict: Verdict) -> str:
    name, least, most = f"{verdict.entrant.device} in {verdict.entrant.precision}", verdict.least, verdict.most
    speed = f"{_figure(most)}x" if least == most else f"{_figure(least)}x to {_figure(most)}x"
    if least > 1:
        return f"{name} beats the CPU at every size that both ran: {speed} its speed."
    if verdict.wins_from is None:
        return f"{name} does not beat the CPU at the largest size that both ran: {speed} its speed."
    size = f"{verdict.wins_from} ({_figure(verdict.wins_from.flop / 1e6)} MFLOP a step)"
    return f"{name} beats the CPU from {size} up; over all sizes, {speed} its speed."


def _size(workload: Workload) -> dict[str, Any]:
    return {"layers": workload.layers, "batch_size": workload.batch}


def _seconds(timing: Timing) -> dict[str, float]:
    return {"median": timing.median, "low": timing.low, "high": timing.high}


def as_json(line: Measured | Skipped | Verdict, shares: bool = True) -> dict[str, Any]:
    facts: dict[str, Any] = line.entrant._asdict()
    if isinstance(line, Verdict):
        wins_from = line.wins_from and _size(line.wins_from)
        return facts | {"least_speedup": line.least, "most_speedup": line.most, "wins_from": wins_from}
    facts |= _size(line.workload)
    if isinstance(line, Skipped):
        return facts | {"reason": line.reason}
    if isinstance(line, KernelResult):
        flops = line.flop / line.fused.median
        facts |= {"kernel": line.kernel, "layer": line.layer, "speedup": line.speedup}
        facts |= {"fused_seconds": _seconds(line.fused), "unfused_seconds": _seconds(line.unfused)}
    else:
        flops = line.flops
        facts |= {"step_seconds": _seconds(line.step), "rows_per_second": line.rows_per_second}
        facts |= {"compile_seconds": line.step.compile, "transfer_seconds": line.transfer, "peak_bytes": line.memory}
    share = flops / _ceiling(line.entrant) if shares and line.steady else None
    facts |= {"gflops": flops / 1e9, "share_of_ceiling": share, "steady": line.steady}
    return facts | {"gap": line.gap, "agrees": line.entrant.agrees(line.gap)}
