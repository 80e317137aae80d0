"""`gpubp predict`."""

import argparse
import gzip
import re
import sys
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from gpubp import model_file
from gpubp.cli import files, launch, options
from gpubp.tabular.columns.table import Cells, Table, counted
from gpubp.tabular.predictor import Predictor
from gpubp.tabular.readers import Hints
from gpubp.tabular.report import printable
from gpubp.tabular.target import Classes, as_probabilities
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
    options.add_autotune(parser)
    files.add_reading(parser)


def run(args: argparse.Namespace) -> None:
    suffixes = (args.out or "").lower().removesuffix(".gz")
    if suffixes.endswith((".parquet", ".npz", ".npy", ".json", ".xlsx", ".safetensors", ".onnx")):
        args.usage_error(f"predictions are written as CSV or TSV, so --out cannot be {args.out}")
    if args.out:
        files.check_output(args.out, args.model, args.data)
    predictor, keep = Predictor.load(args.model, args.device, autotune=args.autotune), files.columns(args.keep)
    if args.probabilities:
        predictor.require_probabilities()
    data = predictor.read(args.data, Hints(**files.reading(args), verbatim=tuple(keep), every_row=True))
    kept: dict[str, Cells] = {}
    for wanted in keep:
        if not isinstance(data, Table):
            raise ValueError("--keep copies a table's columns, and this data is no table")
        name = data.column_name(wanted)
        kept[name] = data.columns[name]
    separator = "\t" if suffixes.endswith((".tsv", ".tab")) else ","
    blocks = _blocks(predictor, predictor.outputs(data), kept, args.probabilities, separator)
    if args.out:
        payload = b"".join(block.encode() for block in blocks)
        model_file.write_atomically(
            args.out, gzip.compress(payload, 3) if args.out.lower().endswith(".gz") else payload
        )
        print(f"{counted(len(data), 'row')} written to {args.out}", file=sys.stderr)
    elif sys.stdout.isatty():
        sys.stdout.writelines("\n".join(map(printable, block.split("\n"))) for block in blocks)
    else:
        with launch.writing_output():
            sys.stdout.flush()
            sys.stdout.buffer.writelines(block.encode() for block in blocks)


def _blocks(
    predictor: Predictor, pieces: Iterable[HostArray], kept: Mapping[str, Cells], probabilities: bool, separator: str
) -> Iterator[str]:
    """The text for each piece of the network's outputs, with the header before the first."""
    target, first = predictor.target, 0
    name = f"predicted {target.name}" if target.name in kept else target.name
    for outputs in pieces:
        rows = range(first, first + len(outputs))
        columns = [(title, [cell(cells.text(row)) for row in rows]) for title, cells in kept.items()]
        answers = target.answers(outputs, predictor.network.cost)
        if isinstance(target, Classes):
            columns.append((name, np.array([cell(str(label)) for label in target.labels], object)[answers].tolist()))
            for label, shares in zip(target.labels, as_probabilities(outputs).T, strict=True) if probabilities else ():
                columns.append((f"p({label})", _numbers(shares, 7)))
        else:
            for j, values in enumerate(answers.T):
                # As many digits as the network's precision gives, and more where the values lie far from 0.
                digits = 8 + int(np.log10(max(1, abs(target.centre[j]) / target.scale[j])))
                digits = 17 if outputs.dtype == np.float64 else min(digits, 17)
                columns.append((name if target.width == 1 else f"{name}{j}", _numbers(values, digits)))
        header = [] if first else [separator.join(cell(title) for title, _ in columns)]
        yield "\n".join([*header, *map(separator.join, zip(*(cells for _, cells in columns), strict=True)), ""])
        first = rows.stop


def cell(text: str) -> str:
    """Text as a cell that no spreadsheet runs as a formula, whichever separator it splits on. Numbers stay."""
    if not _NUMBER.fullmatch(text.strip()):
        text = re.sub(rf"(^|[;\t\r\n])(?=\"*{_FORMULA})", r"\1'", text)
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",;\t\r\n]', text) else text


def _numbers(values: HostArray, digits: int) -> list[str]:
    return list(map(f"%.{digits}g".__mod__, values.tolist()))
