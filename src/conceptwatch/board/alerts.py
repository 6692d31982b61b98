"""Verdicts as scalars, text, before-and-after pictures and parts of the tab."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import asdict
from typing import Any, get_args

from ..bias.evidence import Evidence, Response
from ..bias.verdict import Status, TestName, Verdict, alerts_among
from ..tasks.names import listed
from .concepts import crops_of
from .summaries import Summaries
from .tables import verdict_rows
from .text import markdown, markdown_table, tag
from .tiles import Row, Scene, sheet

_MOST_SPELLED_OUT = 5
# Under the control and the foreign image. One with no caption is not shown.
_CAPTIONS = {
    "background": ("usual background", "foreign background"),
    "worst backgrounds": ("worst usual background", "worst foreign background"),
    "rim": ("usual rim", "foreign rim"),
    "inner rim": ("usual rim", "foreign rim"),
    "neighbour": ("other {}", "no {}"),
    "place": ("usual place", "other place"),
    "synthetic": ("", "synthetic background"),
    "phantom": ("erased", "same hole elsewhere"),
}
_COUNT_TAGS = dict(
    zip(get_args(Status), ("alerts", "clean", "undecided", "not_testable"), strict=True)
)


def add_verdicts(summaries: Summaries, verdicts: Sequence[Verdict], news: Sequence[str]) -> None:
    counts = Counter(verdict.status for verdict in verdicts)
    tested = [verdict for verdict in verdicts if verdict.has_figures]
    summaries.scalars |= {tag("bias", name): counts[status] for status, name in _COUNT_TAGS.items()}
    summaries.scalars |= {_tag(each, "reliance"): each.reliance for each in tested}
    summaries.scalars |= {
        _tag(each, "phantom"): each.phantom for each in verdicts if not math.isnan(each.phantom)
    }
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
    """The largest reliance first, and those with none last."""
    undecided = [each for each in verdicts if each.status == "undecided"]
    return sorted(undecided, key=lambda each: -each.reliance if each.has_figures else math.inf)


def closing_lines(verdicts: Sequence[Verdict], still_open: Collection[object]) -> list[str]:
    """The classes that are not known to be clean, but for the alerts that were just announced."""
    doubted = [each for each in verdicts if each.key not in still_open]
    earlier = alerts_among(verdicts) + [each for each in verdicts if each.status != "alert"]
    lines = [f"alert still open: {each}" for each in earlier if each.key in still_open]
    undecided = undecided_among(doubted)
    lines += [f"undecided: {each}" for each in undecided[:_MOST_SPELLED_OUT]]
    if others := listed([each.title for each in undecided[_MOST_SPELLED_OUT:]]):
        lines.append(f"also undecided: {others}")
    if untestable := listed([each.title for each in doubted if each.status == "not testable"]):
        lines.append(f"not testable: {untestable}")
    return lines


def add_evidence(
    summaries: Summaries, alert: Verdict, shown: Sequence[Evidence], responses: Sequence[Response]
) -> None:
    """One row a swap, with the original, the control and the foreign image. Then one a concept."""
    scenes = [list(map(Scene, evidence.images, evidence.regions)) for evidence in shown]
    rows = []
    for place, (evidence, own) in enumerate(zip(shown, scenes, strict=True)):
        captions = zip(own, evidence.scores, ("original", *_CAPTIONS[evidence.test]), strict=True)
        tiles = [
            (scene.photo(), f"{caption.format(*alert.neighbours)}: {score:.2f}")
            for scene, score, caption in captions
            if caption
        ]
        is_first = not place or shown[place - 1].test != evidence.test
        heading = f"{_heading(alert, evidence.test)} " if is_first else ""
        rows.append(Row(heading + evidence.names[0], tiles))
    key = f"{alert.label}/{alert.loader}" if alert.loader else f"{alert.label}"
    summaries.parts[f"evidence/{key}"] = [row.tiles for row in rows]
    cards: list[dict[str, Any]] = [
        asdict(concept)
        | {"side": own.side, "heatmap": scenes[0][1 + own.side].heatmap(own.heatmaps[0])}
        | {
            "alike": [
                (c.layer, c.index)
                for c, r in zip(alert.concepts, responses, strict=True)
                if r.same_as == place
            ]
        }
        | crops_of(own.references)
        for place, (concept, own) in enumerate(zip(alert.concepts, responses, strict=False))
        if own.same_as is None
    ]
    summaries.parts[f"cause/{key}"] = {"images": [each.names for each in shown], "cards": cards}
    for card in cards:
        where = ("usual", "foreign")[card["side"]]
        others = [each for each in alert.concepts if (each.layer, each.index) in card["alike"]]
        title = f"{card['layer']} #{card['index']} carries {card['restored']:.0%} of the loss"
        title += "".join(f", #{each.index} {each.restored:.0%}" for each in others)
        crops = [
            (picture.resize((card["heatmap"].height,) * 2), "") for picture in card["references"]
        ]
        rows.append(Row(title, [(card["heatmap"], f"active in {where} surroundings"), *crops[:2]]))
    summaries.pictures[_tag(alert)] = sheet(rows)


def _heading(alert: Verdict, test: TestName) -> str:
    if test == "phantom":
        return (
            f"With {alert.title} erased, its surroundings bring up {alert.phantom:.0%} of its "
            "score. The strongest phantoms:"
        )
    return (
        f"{alert.title} loses {round(100 * alert.reliance)}% of its score ({alert.interval}). "
        f"The largest losses of {alert.swaps} swaps:"
    )


def _tag(verdict: Verdict, *figure: str) -> str:
    loader = [f"loader_{verdict.loader}"] if verdict.loader else []
    return tag("bias", *figure, verdict.name, *loader)
