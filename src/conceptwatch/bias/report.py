"""One validation's verdicts as a JSON file."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import count
from typing import Any

from fsspec.core import url_to_fs

from .decision import Criteria
from .verdict import Verdict

FORMAT_VERSION = 2


def write_report(
    folder: str, run: Mapping[str, Any], criteria: Criteria, verdicts: Sequence[Verdict]
) -> str:
    """Returns the file's path. ``run`` has the stage, epoch and step. No report is overwritten."""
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
    system, root = url_to_fs(folder)
    system.makedirs(root, exist_ok=True)
    stem = f"bias-{run['stage']}-step-{run['step']}"
    names = (f"{stem}{f'-{number}' * (number > 1)}.json" for number in count(1))
    name = next(name for name in names if not system.exists(f"{root}/{name}"))
    # A full disk must not leave half a report under a report's name.
    system.pipe_file(f"{root}/.partial", json.dumps(report, indent=1, allow_nan=False).encode())
    system.mv(f"{root}/.partial", f"{root}/{name}")
    return f"{folder}/{name}"


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
