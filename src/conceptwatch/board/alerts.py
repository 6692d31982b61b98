"""Verdicts as scalars, text, before-and-after pictures and parts of the tab."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import get_args

from ..bias.causes import Evidence
from ..bias.verdict import Status, Verdict
from .colours import Colours
from .page import Page
from .tables import verdict_rows
from .text import markdown, markdown_table, tag
from .tiles import Row, Scene, sheet

_COUNT_TAGS = dict(
    zip(get_args(Status), ("alerts", "clean", "undecided", "not_testable"), strict=True)
)


def add_verdicts(page: Page, verdicts: Sequence[Verdict], news: Sequence[str]) -> None:
    counts = Counter(verdict.status for verdict in verdicts)
    tested = [verdict for verdict in verdicts if verdict.has_figures]
    fresh = [verdict for verdict in tested if verdict.tested_at is None]
    page.scalars |= {tag("bias", name): counts[status] for status, name in _COUNT_TAGS.items()}
    page.scalars |= {tag("bias", "reliance", each.name): each.reliance for each in fresh}
    page.parts["verdicts"] = [asdict(verdict) | {"message": str(verdict)} for verdict in verdicts]
    if tested:
        page.scalars["bias/max_reliance"] = max(verdict.reliance for verdict in tested)
    if news:
        page.texts["bias/alerts"] = "\n\n".join(map(markdown, news))
    if verdicts:
        alerts = [f"**{markdown(str(each))}**" for each in verdicts if each.status == "alert"]
        page.texts["bias/verdicts"] = "\n\n".join([*alerts, markdown_table(verdict_rows(verdicts))])
        summary = ", ".join(f"{counts[each]} {each}" for each in _COUNT_TAGS if counts[each])
        page.lines.append(f"classes by context bias: {summary}")


def evidence_rows(alert: Verdict, shown: Sequence[Evidence], colours: Colours) -> list[Row]:
    """One row a swap: the original, the control, the foreign background, and the carriers."""
    captions = ("original", "usual background", "foreign background")
    if alert.neighbours:
        captions = ("original", f"other {alert.neighbours[0]}", f"no {alert.neighbours[0]}")
    title = (
        f"{alert.name} loses {round(100 * alert.reliance)}% of its score ({alert.interval}). "
        f"The {len(shown)} largest losses of {alert.swaps} swaps:"
    )
    rows: list[Row] = []
    for evidence in shown:
        views = (evidence.original, evidence.control, evidence.foreign)
        scenes = [Scene(colours(view.image), view.region) for view in views]
        tiles = [
            (scene.photo(), f"{caption}: {view.score:.2f}")
            for scene, view, caption in zip(scenes, views, captions, strict=True)
        ]
        tiles += [
            (scenes[1].heatmap(heatmap), f"{concept.layer} #{concept.index}")
            for concept, heatmap in zip(alert.concepts, evidence.heatmaps, strict=False)
        ]
        rows.append(Row("" if rows else title, tiles))
    return rows


def add_evidence(page: Page, alert: Verdict, rows: Sequence[Row]) -> None:
    page.pictures[tag("bias", alert.name)] = sheet(rows)
    page.parts[f"evidence/{alert.label}"] = [row.tiles for row in rows]
