"""The concepts and verdicts of a validation as rows of text."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..bias.verdict import Verdict
from ..concepts.summary import ClassConcepts, Concept, LayerConcepts
from .text import score

_AGAINST = {
    "worst backgrounds": "the worst backgrounds",
    "rim": "a foreign rim",
    "inner rim": "a foreign rim inside its box",
    "place": "other places",
    "synthetic": "synthetic backgrounds",
}


def concept_rows(found: ClassConcepts) -> list[list[str]]:
    is_perturbed = any(layer.sensitivity is not None for layer in found.layers)

    def scores(each: Concept | LayerConcepts) -> list[str]:
        return [score(value) for value in (each.context, each.sensitivity) if value is not None]

    rows = [["layer", "concept", "share of relevance", "context score"]]
    if is_perturbed:
        rows[0].append("background sensitivity")
    for layer in found.layers:
        if not layer.concepts:
            rows.append([layer.name, "no relevance reaches it", *[""] * (len(rows[0]) - 2)])
            continue
        rows.append([layer.name, "all", "", *scores(layer)])
        rows += [["", str(c.index), f"{c.relevance:.1%}", *scores(c)] for c in layer.concepts]
    return rows


def overview_rows(classes: Sequence[ClassConcepts]) -> list[list[str]]:
    """The context score of each class in each layer."""
    header = ["class", "objects", *(layer.name for layer in classes[0].layers)]
    return [header] + [
        [found.name, str(found.objects), *(score(layer.context) for layer in found.layers)]
        for found in classes
    ]


def verdict_rows(verdicts: Sequence[Verdict]) -> list[list[str]]:
    """The largest reliance first."""
    rows = [["class", "verdict", "reliance", "interval", "phantom", "objects", "note"]]
    for each in sorted(verdicts, key=_rank):
        reliance = [_percent(each.reliance), each.interval] if each.has_figures else ["", ""]
        against = " and ".join(each.neighbours) or _AGAINST.get(each.test)
        notes = [against and f"against {against}", each.note]
        figures = [*reliance, _percent(each.phantom), str(each.objects or "")]
        rows.append([each.title, each.status, *figures, "; ".join(filter(None, notes))])
    return rows


def _rank(verdict: Verdict) -> tuple[bool, float]:
    return verdict.status != "alert", -verdict.reliance if verdict.has_figures else math.inf


def _percent(share: float) -> str:
    return "" if math.isnan(share) else f"{round(100 * share)}%"
