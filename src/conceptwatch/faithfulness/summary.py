"""From the sampled objects of one validation to each layer's faithfulness and complexity."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torchmetrics import Metric

from ..concepts.summary import matches_of
from ..functional.faithfulness import Mode
from ..functional.reliance import student_quantile
from ..metrics import ConceptComplexity, ConceptFaithfulness
from ..relevance.explainer import Explainer
from ..relevance.flipping import Flipper
from ..relevance.recipe import Rule
from ..sampling import ObjectId, Sample, by_image
from .curves import both_curves
from .rankings import Ranking, attributions

MODES: tuple[Mode, Mode] = ("flipping", "insertion")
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
        if len(self.curves) < 2:
            return False
        noise = student_quantile(0.05, len(self.curves) - 1) * self.flipping["margin_error"]
        return self.flipping["margin"] > noise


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
    wanted = by_image(sorted({*flipped, *sample.first_objects(objects_per_class)}))

    def work(image: bytes) -> tuple[_ByObject, _ByObject]:
        trace = explainer.trace(sample.load([image]))
        ranked: _ByObject = {}
        curves: _ByObject = {}
        for each, match in matches_of(trace, wanted[image]).items():
            chance = torch.Generator().manual_seed(int.from_bytes(image[:6], "big") + each.slot)
            ranked[each] = attributions(ranking, trace, match, chance)
            if each in flipped:
                flipper, curves[each] = Flipper(explainer.model, trace, match), {}
                for name, random in attributions("random", trace, match, chance).items():
                    own = both_curves(flipper, name, ranked[each][name], False, steps)
                    baseline = both_curves(flipper, name, random, True, steps)
                    curves[each][name] = torch.stack([own, baseline])
        return {each: {k: v.cpu() for k, v in own.items()} for each, own in ranked.items()}, curves

    results = sample.ranks.map(work, sorted(wanted), "Flipping concepts")
    ranked = {each: own for found, _ in results for each, own in found.items()}
    curves = [own for _, found in results for own in found.values()]
    labels = torch.tensor([each.label for each in ranked]).unique(return_inverse=True)[1]
    return [
        _summarise(name, [own[name] for own in ranked.values()], labels, [c[name] for c in curves])
        for name in next(iter(ranked.values()), ())
    ]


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
