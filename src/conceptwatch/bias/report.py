"""One validation's verdicts as a JSON file, and its swaps as a CSV file."""

from __future__ import annotations

import csv
import io
import json
import math
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import count
from typing import Any, NamedTuple

from fsspec.core import url_to_fs

from .decision import Criteria
from .verdict import Verdict

FORMAT_VERSION = 4


class SwapRow(NamedTuple):
    """One swap. ``object`` is the place among the image's labels, and the last three are scores."""

    loader: int
    name: str
    test: str
    image: str
    control_image: str
    foreign_image: str
    object: int
    original: float
    control: float
    foreign: float


def unused_path(folder: str, stage: str, step: int) -> str:
    """So that no report is overwritten."""
    system, root = url_to_fs(folder)
    stem = f"bias-{stage}-step-{step}"
    names = (f"{stem}.json" if number == 1 else f"{stem}-{number}.json" for number in count(1))
    return next(f"{folder}/{name}" for name in names if not system.exists(f"{root}/{name}"))


def write_report(
    path: str, run: Mapping[str, Any], criteria: Criteria, verdicts: Sequence[Verdict]
) -> None:
    """``run`` has the stage, epoch and step."""
    report = {
        "format_version": FORMAT_VERSION,
        **run,
        **asdict(criteria),
        "classes": [_finite(asdict(verdict)) | {"message": str(verdict)} for verdict in verdicts],
    }
    write_file(path, json.dumps(report, indent=1, allow_nan=False).encode())


def write_swaps(report_path: str, rows: Sequence[SwapRow]) -> str:
    """Beside the report. Returns the file's path."""
    path, text = f"{posixpath.splitext(report_path)[0]}.csv", io.StringIO()
    csv.writer(text).writerows([SwapRow._fields, *(map(_cell, row) for row in rows)])
    # With the mark, spreadsheets read it as UTF-8.
    write_file(path, text.getvalue().encode("utf-8-sig", "backslashreplace"))
    return path


def write_file(path: str, content: bytes) -> None:
    system, file = url_to_fs(path)
    system.makedirs(posixpath.dirname(file), exist_ok=True)
    # A full disk must not leave half a report under a report's name.
    system.pipe_file(f"{file}.partial", content)
    system.mv(f"{file}.partial", file)


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r", "'")):
        return f"'{value}"
    return f"{value:.4g}" if isinstance(value, float) else value


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
