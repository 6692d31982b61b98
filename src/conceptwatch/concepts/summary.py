"""From single objects to a class: which concepts it uses, and where they lie."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ..functional.context import relevance_share
from ..metrics import ContextScore
from ..relevance.explainer import Explainer, Trace
from ..relevance.explanation import Explanation
from ..sampling import ObjectId, Sample, by_image
from ..tasks import Match

#: A layer and a channel.
ConceptId = tuple[str, int]


@dataclass(frozen=True)
class Concept:
    """A channel, its mean share of the layer's relevance, and its context score (equation 8)."""

    index: int
    relevance: float
    context: float


@dataclass(frozen=True)
class LayerConcepts:
    """``context`` is the layer's ``ContextScore``.

    It is NaN, and ``concepts`` is empty, if no relevance reached the layer.
    """

    name: str
    context: float
    concepts: tuple[Concept, ...]


@dataclass(frozen=True)
class ClassConcepts:
    """What a measurement found for one class, over this many ``objects``."""

    label: int
    name: str
    objects: int
    layers: tuple[LayerConcepts, ...]


class ExplainedClass:
    """The sampled objects of one class that the model found, and their scores."""

    def __init__(self, objects: Sequence[ObjectId], explanation: Explanation) -> None:
        self.objects = objects
        # Shares, so that a large object counts no more than a small one.
        self._shares = {k: relevance_share(rows) for k, rows in explanation.relevance.items()}
        self._mean_shares = {layer: rows.nanmean(0) for layer, rows in self._shares.items()}
        self._layer_context = {k: _context(explanation, k, None) for k in self._shares}
        self._context = {k: _context(explanation, k, v.shape[1]) for k, v in self._shares.items()}

    def concept(self, layer: str, index: int) -> Concept:
        share, context = self._mean_shares[layer][index], self._context[layer][index]
        return Concept(index, float(share), float(context))

    def summary(self, name: str, top: int) -> ClassConcepts:
        """With the ``top`` most relevant concepts of each layer."""
        layers = []
        for layer, shares in self._mean_shares.items():
            ranked = shares.argsort(descending=True, stable=True)[:top].tolist()
            concepts = tuple(self.concept(layer, index) for index in ranked if shares[index] > 0)
            layers.append(LayerConcepts(layer, float(self._layer_context[layer]), concepts))
        return ClassConcepts(self.objects[0].label, name, len(self.objects), tuple(layers))

    def most_relevant(self, layer: str, index: int) -> list[ObjectId]:
        """The objects in the order of the concept's share of their relevance, one an image."""
        shares = dict(zip(self.objects, self._shares[layer][:, index].tolist(), strict=True))
        ranked = sorted((o for o in shares if shares[o] > 0), key=lambda o: -shares[o])
        return [own[0] for own in by_image(ranked).values()]


def _context(explanation: Explanation, layer: str, num_concepts: int | None) -> Tensor:
    # Every rank has all objects, so there is nothing to synchronise.
    metric = ContextScore(num_concepts, layer=layer, sync_on_compute=False)
    metric.update(explanation)
    scores: Tensor = metric.compute()
    return scores.view(-1)  # torchmetrics drops an axis of length one.


def matches_of(trace: Trace, objects: Sequence[ObjectId]) -> dict[ObjectId, Match]:
    """Those of an image's ``objects`` that the model found."""
    by_slot = {match.slot: match for match in trace.matches}
    return {each: by_slot[each.slot] for each in objects if each.slot in by_slot}


def explain_classes(
    explainer: Explainer, sample: Sample, per_class: int
) -> tuple[dict[int, ExplainedClass], int]:
    """The classes by label, and on how many images the model's scores were not finite."""
    wanted = by_image(sample.first_objects(per_class))

    def work(image: bytes) -> dict[ObjectId, Explanation] | None:
        trace = explainer.trace(sample.load([image]))
        if not trace.prediction.is_finite:
            return None
        matches = matches_of(trace, wanted[image])
        whole = Explanation.of(0, trace, list(matches.values()))
        return dict(zip(matches, whole.scores_by_object(), strict=True))

    results = sample.ranks.map(work, sorted(wanted), "Explaining")
    by_class: dict[int, dict[ObjectId, Explanation]] = defaultdict(dict)
    for found in filter(None, results):
        for each, explanation in found.items():
            by_class[each.label][each] = explanation
    classes = {
        label: ExplainedClass(sorted(own), Explanation.join([own[each] for each in sorted(own)]))
        for label, own in sorted(by_class.items())
    }
    return classes, sum(found is None for found in results)
