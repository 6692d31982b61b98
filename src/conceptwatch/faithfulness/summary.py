"""From the sampled objects of one validation to each layer's faithfulness and complexity."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor
from torchmetrics import Metric

from ..concepts.objects import Matches, map_objects
from ..functional.faithfulness import Mode
from ..functional.reliance import student_quantile
from ..metrics import ConceptComplexity, ConceptFaithfulness
from ..relevance.explainer import Explainer
from ..relevance.flipping import Flipper
from ..relevance.recipe import Rule
from ..relevance.trace import Trace
from ..sampling import ObjectId, Sample, by_image
from .curves import measure_curves
from .rankings import Ranking, attributions

MODES: tuple[Mode, Mode] = ("flipping", "insertion")
_SMALL_MARGIN = 0.05
#: For each object, a tensor for each layer.
_ByObject = dict[ObjectId, dict[str, Tensor]]


@dataclass(frozen=True)
class LayerFaithfulness:
    """The figures are those of ``ConceptFaithfulness`` and ``ConceptComplexity``.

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
        return self.flipping["margin"] > self._noise

    @property
    def finding(self) -> Literal["faithful", "no better than random", "too few objects to know"]:
        """A ranking is no better than random if its margin is under 0.05 with 95 % confidence."""
        if self.beats_random:
            return "faithful"
        is_small = self.flipping["margin"] + self._noise < _SMALL_MARGIN
        return "no better than random" if is_small else "too few objects to know"

    @property
    def _noise(self) -> float:
        if len(self.curves) < 2:
            return math.inf
        return student_quantile(0.05, len(self.curves) - 1) * self.flipping["margin_error"]


def measure_faithfulness(
    explainer: Explainer,
    sample: Sample,
    ranking: Ranking | Rule,
    objects: int,
    steps: int | None,
    objects_per_class: int,
) -> list[LayerFaithfulness]:
    """Curves for ``objects`` objects, and the complexity from ``objects_per_class`` of each."""
    flipped = set(_across_classes(sample, objects))
    wanted, images = {*flipped, *sample.first_objects(objects_per_class)}, by_image(flipped)

    def work(trace: Trace, matches: Matches) -> tuple[_ByObject, _ByObject]:
        def ranked_by(
            ranking: Ranking | Rule, own: Sequence[ObjectId], draw: int = 0
        ) -> dict[str, Tensor]:
            seeds = [each.seed(draw) for each in own]
            return attributions(ranking, trace, [matches[each] for each in own], seeds)

        ranked, own = ranked_by(ranking, [*matches]), [each for each in matches if each in flipped]
        is_flipped = torch.tensor([each in flipped for each in matches], dtype=torch.bool)
        curves = measure_curves(
            Flipper(explainer.model, trace, [matches[each] for each in own]),
            {name: table[is_flipped] for name, table in ranked.items()},
            ranked_by("random", own, 1),
            steps,
        )
        return _by_object([*matches], ranked), _by_object(own, curves)

    # A replay runs all images of its record, so those with nothing to flip get their own.
    ranked, curves = _ByObject(), _ByObject()
    for has_flips, description in ((True, "Flipping concepts"), (False, "Ranking concepts")):
        chosen = [each for each in wanted if (each.image in images) == has_flips]
        for tables, own in map_objects(
            explainer, sample, chosen, work, description, flipped.__contains__
        ):
            ranked, curves = ranked | tables, curves | own
    order = sorted(ranked)
    labels = torch.tensor([each.label for each in order]).unique(return_inverse=True)[1]
    return [
        _summarise(
            name,
            [ranked[o][name] for o in order],
            labels,
            [curves[o][name] for o in sorted(curves)],
        )
        for name in next(iter(ranked.values()), ())
    ]


def _by_object(objects: Sequence[ObjectId], tables: Mapping[str, Tensor]) -> _ByObject:
    return {each: {k: v[n].clone() for k, v in tables.items()} for n, each in enumerate(objects)}


def _across_classes(sample: Sample, count: int) -> list[ObjectId]:
    """Every class's first object comes before any class's second."""
    places = [(place, each) for own in sample.objects.values() for place, each in enumerate(own)]
    return [each for _, each in sorted(places)[:count]]


def _summarise(
    name: str, ranked: Sequence[Tensor], labels: Tensor, measured: Sequence[Tensor]
) -> LayerFaithfulness:
    rows = torch.stack(list(ranked))
    curves = torch.cat([torch.zeros(0, 2, 2, rows.shape[1] + 1), *(c[None] for c in measured)])
    curves = curves[curves.isfinite().flatten(1).all(1)]

    def figures(metric: Metric, *inputs: Tensor) -> dict[str, float]:
        metric.update(*inputs)
        return {key: float(value) for key, value in metric.compute().items()}

    # Every rank has all objects, so there is nothing to synchronise.
    flipping, insertion = (
        figures(ConceptFaithfulness(mode, sync_on_compute=False), *curves[:, :, place].unbind(1))
        for place, mode in enumerate(MODES)
    )
    complexity = ConceptComplexity(rows.shape[1], int(labels.max()) + 1, sync_on_compute=False)
    return LayerFaithfulness(name, flipping, insertion, figures(complexity, rows, labels), curves)
