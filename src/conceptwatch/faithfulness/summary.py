"""From the sampled objects of one validation to each layer's faithfulness and complexity."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..functional.complexity import concept_complexity
from ..functional.faithfulness import Mode, concept_faithfulness
from ..functional.reliance import student_quantile
from ..relevance.explainer import Trace
from ..relevance.flipping import Flipper
from ..relevance.forward import Subject
from ..relevance.recipe import Rule
from ..relevance.survey import matches_of
from ..tasks import Match
from ..tasks.bank import Bank, Pick
from .curves import both_curves
from .rankings import Ranking, attributions

MODES: tuple[Mode, Mode] = ("flipping", "insertion")


@dataclass(frozen=True)
class Ranked:
    """One object. By layer: its attribution, and 2 × 2 × points (ranked, random; ``MODES``)."""

    label: int
    attribution: Mapping[str, Tensor]
    curves: Mapping[str, Tensor]


@dataclass(frozen=True)
class LayerFaithfulness:
    """The figures are those of ``concept_faithfulness`` and ``concept_complexity``.

    ``curves`` is objects × 2 (ranked, random) × 2 (flipping, insertion) × (channels + 1).
    """

    name: str
    flipping: Mapping[str, float]
    insertion: Mapping[str, float]
    complexity: Mapping[str, float]
    curves: Tensor = field(repr=False, compare=False)

    @property
    def beats_random(self) -> bool:
        """Whether the flipping margin is above 0 with 95 % confidence."""
        if len(self.curves) < 2:
            return False
        noise = student_quantile(0.05, len(self.curves) - 1) * self.flipping["margin_error"]
        return self.flipping["margin"] > noise


def across_classes(bank: Bank, count: int) -> list[Pick]:
    """Every class's first object comes before any class's second."""
    places = [(place, pick) for picks in bank.picks.values() for place, pick in enumerate(picks)]
    return [pick for _, pick in sorted(places)[:count]]


@dataclass(frozen=True)
class Ranker:
    """Ranks the concepts of the picked objects, and flips them for those in ``flipped``."""

    subject: Subject
    ranking: Ranking | Rule
    flipped: Collection[Pick]
    steps: int | None

    def __call__(self, trace: Trace, picks: Sequence[Pick]) -> list[Ranked]:
        matches = matches_of(trace, picks)
        chances = [
            torch.Generator().manual_seed(int.from_bytes(pick.image[:6], "big") + pick.slot)
            for pick in matches
        ]
        objects = list(zip(matches, matches.values(), chances, strict=True))
        rows = [attributions(self.ranking, trace, match, chance) for _, match, chance in objects]
        layers = trace.attribution.layers if rows else ()
        stacked = {name: torch.stack([row[name] for row in rows]).cpu() for name in layers}
        results = []
        for place, (pick, match, chance) in enumerate(objects):
            ranked = {name: each[place] for name, each in stacked.items()}
            curves = self._curves(trace, match, ranked, chance) if pick in self.flipped else {}
            results.append(Ranked(pick.label, ranked, curves))
        return results

    def _curves(
        self, trace: Trace, match: Match, ranked: Mapping[str, Tensor], chance: torch.Generator
    ) -> dict[str, Tensor]:
        flipper, curves = Flipper(self.subject, trace, match), {}
        for name, random in attributions("random", trace, match, chance).items():
            own = both_curves(flipper, name, ranked[name], False, self.steps)
            curves[name] = torch.stack([own, both_curves(flipper, name, random, True, self.steps)])
        return curves


def summarise(objects: Sequence[Ranked]) -> list[LayerFaithfulness]:
    layers = []
    labels = torch.tensor([each.label for each in objects])
    for name, first in objects[0].attribution.items() if objects else ():
        measured = [each.curves[name][None] for each in objects if each.curves]
        curves = torch.cat([torch.zeros(0, 2, 2, len(first) + 1), *measured])
        curves = curves[curves.isfinite().flatten(1).all(1)]
        figures = [
            concept_faithfulness(curves[:, 0, place], curves[:, 1, place], mode)
            for place, mode in enumerate(MODES)
        ]
        figures.append(
            concept_complexity(torch.stack([o.attribution[name] for o in objects]), labels)
        )
        flipping, insertion, complexity = ({k: float(v) for k, v in f.items()} for f in figures)
        layers.append(LayerFaithfulness(name, flipping, insertion, complexity, curves))
    return layers
