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

from ..version import __version__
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


def unused_path(folder: str, stem: str) -> str:
    """For a report, so that neither it nor the files beside it overwrite anything."""
    system, root = url_to_fs(folder)
    stems = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    free = (s for s in stems if not any(system.exists(f"{root}/{s}.{k}") for k in ("json", "html")))
    return f"{folder}/{next(free)}.json"


def write_report(
    path: str, run: Mapping[str, Any], criteria: Criteria, verdicts: Sequence[Verdict]
) -> None:
    """``run`` has the stage, epoch, step and checkpoint."""
    report = {
        "format_version": FORMAT_VERSION,
        "conceptwatch": __version__,
        **run,
        **asdict(criteria),
        "classes": [_finite(asdict(verdict)) | {"message": str(verdict)} for verdict in verdicts],
    }
    write_file(path, json.dumps(report, indent=1, allow_nan=False).encode())


def write_swaps(path: str, rows: Sequence[SwapRow]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows([SwapRow._fields, *(map(_cell, row) for row in rows)])
    # With the mark, spreadsheets read it as UTF-8.
    write_file(path, text.getvalue().encode("utf-8-sig", "backslashreplace"))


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
