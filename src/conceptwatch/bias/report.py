"""One validation's verdicts as a JSON file."""

from __future__ import annotations

import json
import math
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import count
from typing import Any

from fsspec.core import url_to_fs

from .decision import Criteria
from .verdict import Verdict

FORMAT_VERSION = 3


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
        "classes": [
            {key: _finite(value) for key, value in asdict(verdict).items()}
            | {"message": str(verdict)}
            for verdict in verdicts
        ],
    }
    system, file = url_to_fs(path)
    system.makedirs(posixpath.dirname(file), exist_ok=True)
    # A full disk must not leave half a report under a report's name.
    system.pipe_file(f"{file}.partial", json.dumps(report, indent=1, allow_nan=False).encode())
    system.mv(f"{file}.partial", file)


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
