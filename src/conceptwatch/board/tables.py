"""The concepts and verdicts of a validation as rows of text."""

from __future__ import annotations

from collections.abc import Sequence

from ..bias.verdict import Verdict
from ..concepts.summary import ClassConcepts
from .text import score


def concept_rows(found: ClassConcepts) -> list[list[str]]:
    rows = [["layer", "concept", "share of relevance", "context score"]]
    for layer in found.layers:
        if not layer.concepts:
            rows.append([layer.name, "no relevance reaches it", "", ""])
            continue
        rows.append([layer.name, "all", "", score(layer.context)])
        rows += [["", str(c.index), f"{c.relevance:.1%}", score(c.context)] for c in layer.concepts]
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
    rows = [["class", "verdict", "reliance", "interval", "objects", "note"]]
    tested = [verdict for verdict in verdicts if verdict.has_figures]
    for each in sorted(tested, key=lambda verdict: (verdict.status != "alert", -verdict.reliance)):
        notes = [f"against {' and '.join(each.neighbours)}" * bool(each.neighbours), each.note]
        figures = [f"{round(100 * each.reliance)}%", each.interval, str(each.objects)]
        rows.append([each.name, each.status, *figures, "; ".join(filter(None, notes))])
    return rows + [[v.name, v.status, "", "", "", v.note] for v in verdicts if not v.has_figures]
