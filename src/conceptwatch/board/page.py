"""The Concepts tab as one HTML file, which needs no server and no other file."""

from __future__ import annotations

import json
import re
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import asdict
from html import escape
from pathlib import Path
from typing import Any

from ..version import __version__
from .record import FORMAT_VERSION, Moment, trends_of
from .text import printable

_STATIC = Path(__file__).parent / "plugin" / "static"
_TEMPLATE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:;
 style-src 'unsafe-inline'; script-src 'unsafe-inline' data:">
<title>conceptwatch: {title}</title>
<style>{style}</style>
<body><p class="about"><b>{title}</b>. {checkpoint} Written by conceptwatch {version}. It holds
validation images.</p>
<script type="application/json" id="records">{records}</script>
<script type="importmap">{modules}</script>
<script type="module">import {{ render }} from "index.js"; render();</script>
"""


class Page:
    """Keeps the latest of each part that the monitors made, and each class's reliances."""

    def __init__(self) -> None:
        self._parts: dict[tuple[str, str], tuple[dict[str, Any], int, Sequence[bytes]]] = {}
        self._reliances: list[tuple[dict[str, Any], list[dict[str, Any]]]] = []
        self._latest: dict[str, Any] = {}

    def __bool__(self) -> bool:
        return bool(self._parts)

    def add(self, monitor: str, moment: Moment, blobs: Sequence[bytes]) -> None:
        """``blobs`` are those of an event file's record."""
        self._latest = {"id": f"{moment.stage}/{moment.step}", **asdict(moment)}
        for name, place in json.loads(blobs[0]).items():
            self._parts[monitor, name] = self._latest, place, blobs
            if name == "verdicts":
                kept = ("label", "loader", "reliance")
                own = [{key: each[key] for key in kept} for each in json.loads(blobs[place])]
                self._reliances.append((self._latest, own))

    def html(self, checkpoint: str | None) -> bytes:
        moment = self._latest
        when = "" if moment["step"] is None else f", epoch {moment['epoch']}, step {moment['step']}"
        named = f"Checkpoint: {checkpoint}." if checkpoint else "No checkpoint is named."
        return _TEMPLATE.format(
            title=f"{moment['stage'].capitalize()}{when}",
            checkpoint=escape(printable(named)),
            version=__version__,
            style=(_STATIC / "style.css").read_text("utf-8"),
            records=json.dumps(self._records(), separators=(",", ":")).replace("<", "\\u003c"),
            modules=json.dumps({"imports": _modules()}),
        ).encode()

    def _records(self) -> dict[str, Any]:
        """What the tab would ask its server for."""
        parts, pictures = {}, {}
        for (monitor, name), (moment, place, blobs) in self._parts.items():
            parts[f"{monitor}/{name}"] = {"moment": moment, "data": json.loads(blobs[place])}
            for number in map(int, re.findall(rb'{"picture":(\d+)}', blobs[place])):
                pictures[f"{monitor}/{moment['id']}/{number}"] = b64encode(blobs[number]).decode()
        monitors = sorted({monitor for monitor, _ in self._parts})
        return {
            "format_version": FORMAT_VERSION,
            "runs": [["run", [self._latest | {"monitors": monitors}]]],
            "trends": trends_of(self._reliances),
            "parts": parts,
            "pictures": pictures,
        }


def _modules() -> dict[str, str]:
    """The tab's own scripts as data addresses, among which relative imports do not work."""
    sources = {file.name: file.read_bytes() for file in sorted(_STATIC.glob("*.js"))}
    sources["server.js"] = sources.pop("embedded.js")
    plain = {name: source.replace(b'from "./', b'from "') for name, source in sources.items()}
    return {
        name: f"data:text/javascript;base64,{b64encode(s).decode()}" for name, s in plain.items()
    }
