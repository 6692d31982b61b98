"""Users' text stays text: in tags, in Markdown and on the console."""

from __future__ import annotations

import math
from collections.abc import Sequence
from urllib.parse import quote


def tag(*parts: str) -> str:
    """Joins ``parts`` with slashes. What would split or hide a part is percent-encoded."""
    quoted = (
        "".join(
            quote(c, safe="", errors="surrogatepass") if c in "/%" or not c.isprintable() else c
            for c in part
        )
        for part in parts
    )
    # Some loggers keep a tag as a path.
    return "/".join(part if part.strip(".") else part.replace(".", "%2E") for part in quoted)


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def markdown(text: str) -> str:
    """Character references survive both Markdown and TensorBoard's HTML filter."""
    return "".join(c if c.isalnum() or c in " ,%" else f"&#{ord(c)};" for c in printable(text))


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header."""
    lines = ["| " + " | ".join(map(markdown, row)) + " |" for row in rows]
    return "\n".join([lines[0], "|" + " --- |" * len(rows[0]), *lines[1:]])


def console_table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def score(value: float) -> str:
    return "n/a" if math.isnan(value) else f"{value:.2f}"
