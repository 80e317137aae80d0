"""The processes that do the work. Each task has its own, since a fault in a kernel spoils the process that it is in."""

import argparse
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

import gpubp
from bench.cuda.venue import Venue, emulator
from gpubp import cli, devices


def check(venue: Venue) -> bool:
    return cli.main(["check", "--device", "cuda"]) == 0


def main(arguments: Sequence[str] | None = None) -> int:
    """A task is a function of the venue and of strings, which says whether all went well."""
    parser = argparse.ArgumentParser("python -m bench.cuda.child", description=__doc__)
    parser.add_argument("task", help="MODULE.FUNCTION, in bench.cuda")
    parser.add_argument("arguments", nargs="*")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--peers", nargs="*", default=[])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--scratch", type=Path, required=True)
    options = parser.parse_args(arguments)
    module, function = options.task.split(".")
    task: Callable[..., bool] = getattr(import_module(f"bench.cuda.{module}"), function)
    warnings.simplefilter("error", gpubp.FallbackWarning)  # or a slower way would pass for the one that is meant
    with emulator() if options.rehearse else nullcontext():
        devices.resolve("cuda")  # tests would only skip
        venue = Venue(options.rehearse, options.peers, options.out, options.scratch, options.seed)
        return not task(venue, *options.arguments)


if __name__ == "__main__":
    sys.exit(main())
