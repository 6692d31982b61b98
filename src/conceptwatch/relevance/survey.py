"""The concepts of each class, from the sampled objects of one validation."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from ..tasks import Match
from ..tasks.bank import Pick
from ..tasks.names import ClassNames
from .explainer import Trace
from .summary import ClassConcepts, ObjectScores, summarise


@dataclass(frozen=True)
class Measured:
    """A picked object that the model predicted. ``area`` is its share of the image."""

    pick: Pick
    area: float
    scores: ObjectScores


def matches_of(trace: Trace, picks: Sequence[Pick]) -> dict[Pick, Match]:
    by_slot = {match.slot: match for match in trace.matches}
    return {pick: by_slot[pick.slot] for pick in picks if pick.slot in by_slot}


def measure(trace: Trace, picks: Sequence[Pick]) -> list[Measured] | None:
    """None if the model's scores are not finite."""
    if not trace.prediction.is_finite:
        return None
    matches = matches_of(trace, picks)
    if not matches:
        return []
    areas = torch.stack([match.region.float().mean() for match in matches.values()]).tolist()
    relevance, context = (
        {name: rows.cpu() for name, rows in scores.items()}
        for scores in trace.scores(list(matches.values()))
    )
    return [
        Measured(
            pick,
            areas[row],
            ObjectScores(
                {name: rows[row].clone() for name, rows in relevance.items()},
                {name: rows[row].clone() for name, rows in context.items()},
            ),
        )
        for row, pick in enumerate(matches)
    ]


class Survey:
    """``results`` has what ``measure`` gave for each image, and ``labels`` the labelled classes."""

    def __init__(
        self,
        results: Sequence[list[Measured] | None],
        labels: Collection[int],
        names: ClassNames,
        top_concepts: int,
    ) -> None:
        self._names = names
        self.not_finite = sum(result is None for result in results)
        measured = [each for result in results for each in result or ()]
        self.objects: dict[int, list[Measured]] = {}
        for each in sorted(measured, key=lambda each: (each.pick.label, each.pick)):
            self.objects.setdefault(each.pick.label, []).append(each)
        self.classes = [self.summary(label, top_concepts) for label in self.objects]
        self.missed = sorted(set(labels) - self.objects.keys())

    def summary(self, label: int, top_concepts: int) -> ClassConcepts:
        scores = [each.scores for each in self.objects[label]]
        return summarise(label, self._names[label], scores, top_concepts)
