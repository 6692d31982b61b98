"""Verdicts as scalars, text, before-and-after pictures and parts of the tab."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import asdict
from typing import get_args

from ..bias.causes import Evidence
from ..bias.verdict import Status, Verdict, alerts_among
from ..tasks.names import listed
from .colours import Colours
from .summaries import Summaries
from .tables import verdict_rows
from .text import markdown, markdown_table, tag
from .tiles import Row, Scene, sheet

_MOST_SPELLED_OUT = 5
_COUNT_TAGS = dict(
    zip(get_args(Status), ("alerts", "clean", "undecided", "not_testable"), strict=True)
)


def add_verdicts(summaries: Summaries, verdicts: Sequence[Verdict], news: Sequence[str]) -> None:
    counts = Counter(verdict.status for verdict in verdicts)
    tested = [verdict for verdict in verdicts if verdict.has_figures]
    summaries.scalars |= {tag("bias", name): counts[status] for status, name in _COUNT_TAGS.items()}
    summaries.scalars |= {tag("bias", "reliance", each.name): each.reliance for each in tested}
    summaries.parts["verdicts"] = [
        asdict(verdict) | {"message": str(verdict)} for verdict in verdicts
    ]
    if tested:
        summaries.scalars["bias/max_reliance"] = max(verdict.reliance for verdict in tested)
    if news:
        summaries.texts["bias/alerts"] = "\n\n".join(map(markdown, news))
    if verdicts:
        alerts = [f"**{markdown(str(each))}**" for each in verdicts if each.status == "alert"]
        summaries.texts["bias/verdicts"] = "\n\n".join(
            [*alerts, markdown_table(verdict_rows(verdicts))]
        )
        summary = ", ".join(f"{counts[each]} {each}" for each in _COUNT_TAGS if counts[each])
        summaries.lines.append(f"classes by context bias: {summary}")


def undecided_among(verdicts: Sequence[Verdict]) -> list[Verdict]:
    """Those with figures, the largest reliance first."""
    tested = [each for each in verdicts if each.status == "undecided" and each.has_figures]
    return sorted(tested, key=lambda verdict: -verdict.reliance)


def closing_lines(verdicts: Sequence[Verdict], announced: Collection[int]) -> list[str]:
    """The classes that are not known to be clean, but for the alerts that were just announced."""
    lines = [f"alert still open: {v}" for v in alerts_among(verdicts) if v.label not in announced]
    undecided = undecided_among(verdicts)
    lines += [f"undecided: {each}" for each in undecided[:_MOST_SPELLED_OUT]]
    if others := listed([each.name for each in undecided[_MOST_SPELLED_OUT:]]):
        lines.append(f"also undecided: {others}")
    if untestable := listed([each.name for each in verdicts if each.status == "not testable"]):
        lines.append(f"not testable: {untestable}")
    return lines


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
        pairs = zip(evidence.images, evidence.regions, strict=True)
        scenes = [Scene(colours(image), region.to_tensor(image.device)) for image, region in pairs]
        tiles = [
            (scene.photo(), f"{caption}: {score:.2f}")
            for scene, score, caption in zip(scenes, evidence.scores, captions, strict=True)
        ]
        tiles += [
            (scenes[1].heatmap(heatmap), f"{concept.layer} #{concept.index}")
            for concept, heatmap in zip(alert.concepts, evidence.heatmaps, strict=False)
        ]
        rows.append(Row("" if rows else title, tiles))
    return rows


def add_evidence(summaries: Summaries, alert: Verdict, rows: Sequence[Row]) -> None:
    summaries.pictures[tag("bias", alert.name)] = sheet(rows)
    summaries.parts[f"evidence/{alert.label}"] = [row.tiles for row in rows]
