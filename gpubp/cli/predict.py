"""`gpubp predict`."""

import argparse
import gzip
import re
import sys
from collections.abc import Sequence

import numpy as np

from gpubp import model_file
from gpubp.cli import files, options
from gpubp.predictor.predictor import Predictor
from gpubp.predictor.report import printable
from gpubp.predictor.target import Classes, check_probabilities
from gpubp.readers import Hints
from gpubp.tables.table import Table, counted
from gpubp_kernels.backend import HostArray

_NUMBER = re.compile(r"[-+]?([0-9]+([.,][0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_FORMULA = r"\s*[-=+@\uff0d\uff1d\uff0b\uff20]"  # the full-width signs count in East Asian spreadsheets


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=files.MODEL)
    add("data", metavar="DATA", help=files.DATA)
    add("--out", metavar="FILE", help="CSV, or .tsv, either also .gz (default: standard output)")
    add("--probabilities", "--proba", action="store_true", help="add a column for each class")
    add("--keep", action="append", default=[], metavar="COLUMNS", help="columns of DATA to copy, such as an identifier")
    options.add_device(parser)
    files.add_reading(parser)


def run(args: argparse.Namespace) -> None:
    suffixes = (args.out or "").lower().removesuffix(".gz")
    if suffixes.endswith((".parquet", ".npz", ".npy", ".json", ".xlsx", ".safetensors", ".onnx")):
        args.usage_error(f"predictions are written as CSV or TSV, so --out cannot be {args.out}")
    if args.out:
        files.check_output(args.out, args.model, args.data)
    predictor, keep = Predictor.load(args.model, args.device), files.columns(args.keep)
    target, cost = predictor.target, predictor.network.cost
    if args.probabilities:
        if not isinstance(target, Classes):
            raise ValueError("this model predicts values, which have no probabilities")
        check_probabilities(cost)
    loaded = predictor.read(args.data, Hints(**files.reading(args), verbatim=tuple(keep)))
    columns: list[tuple[str, Sequence[str]]] = []
    for wanted in keep:
        if not isinstance(loaded.data, Table):
            raise ValueError("--keep copies a table's columns, and this data is no table")
        cells = loaded.data.columns[name := loaded.data.column_name(wanted)]
        columns.append((name, [cell(cells.text(row)) for row in range(len(cells))]))
    outputs = predictor.outputs(loaded)
    answers, name = target.answers(outputs, cost), target.name
    name = f"predicted {name}" if name in dict(columns) else name
    if isinstance(target, Classes):
        columns.append((name, np.array([cell(str(label)) for label in target.labels], object)[answers].tolist()))
        if args.probabilities:
            shares = target.probabilities(outputs, cost).T
            columns += [(f"p({label})", _numbers(share, 7)) for label, share in zip(target.labels, shares, strict=True)]
    else:
        for j, values in enumerate(answers.T):
            # As many digits as the network's precision gives, and more where the values lie far from 0.
            digits = 8 + int(np.log10(max(1, abs(target.centre[j]) / target.scale[j])))
            digits = 17 if outputs.dtype == np.float64 else min(digits, 17)
            columns.append((name if target.width == 1 else f"{name}{j}", _numbers(values, digits)))
    separator = "\t" if suffixes.endswith((".tsv", ".tab")) else ","
    rows = map(separator.join, zip(*(cells for _, cells in columns), strict=True))
    _write("\n".join([separator.join(cell(name) for name, _ in columns), *rows, ""]), args.out, len(outputs))


def cell(text: str) -> str:
    """Text as a cell that no spreadsheet runs as a formula, whichever separator it splits on. Numbers stay."""
    if not _NUMBER.fullmatch(text.strip()):
        text = re.sub(rf"(^|[;\t\r\n])(?=\"*{_FORMULA})", r"\1'", text)
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",;\t\r\n]', text) else text


def _numbers(values: HostArray, digits: int) -> list[str]:
    return list(map(f"%.{digits}g".__mod__, values.tolist()))


def _write(text: str, out: str | None, rows: int) -> None:
    if out:
        payload = text.encode()
        model_file.write_atomically(out, gzip.compress(payload, 3) if out.lower().endswith(".gz") else payload)
        print(f"{counted(rows, 'row')} written to {out}", file=sys.stderr)
    elif sys.stdout.isatty():
        sys.stdout.write("\n".join(map(printable, text.split("\n"))))
    else:
        sys.stdout.flush()
        sys.stdout.buffer.write(text.encode())
