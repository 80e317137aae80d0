"""A file of results, rewritten whole as each one comes, so that a run that is cut short loses nothing."""

import datetime
import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

from bench import ROOT
from bench.race import Row

RESULTS = ROOT / "bench" / "results"
PACKAGES = ("jax", "torch", "scikit-learn", "onnxruntime", "cupy-cuda12x", "cupy-cuda13x")


def commit() -> str | None:
    """The checkout's commit, marked if the code differs from it. None in a copy without its history."""
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        return None

    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True).stdout.strip()

    head, changes = git("rev-parse", "--short=12", "HEAD"), git("status", "--porcelain", "gpubp", "kernels")
    return head + "-modified" * bool(changes) if head else None


def stamp() -> Row:
    return {"commit": commit(), "date": str(datetime.date.today())}


class Record:
    """Facts about a run, and its `rows`. With no path, nothing is written."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.contents: dict[str, Any] = json.loads(path.read_text()) if path and path.exists() else {"rows": []}

    @property
    def rows(self) -> list[Row]:
        return list(self.contents["rows"])

    def keep_if(self, **facts: Any) -> None:
        """Carry on from the earlier results only if they share these facts: two machines never share a file."""
        if any(self.contents.get(key) != fact for key, fact in facts.items()):
            self.contents = facts | {"rows": []}

    def update(self, **facts: Any) -> None:
        self.contents |= facts
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft = self.path.with_suffix(".draft")
            draft.write_text(_text(_plain(self.contents)))
            draft.replace(self.path)


def _text(contents: dict[str, Any]) -> str:
    """JSON with one line for each row."""
    rows = ",\n".join(json.dumps(row, separators=(",", ":")) for row in contents.pop("rows"))
    return json.dumps(contents | {"rows": []}, indent=1).removesuffix("[]\n}") + f"[\n{rows}\n]}}\n"


def _plain(value: Any) -> Any:
    """Floats keep five digits, and those that JSON cannot hold become null."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.5g}") if abs(value) < float("inf") else None
    return value
