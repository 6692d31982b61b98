"""From single objects to a class: which concepts it uses, and where they lie."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..batching import joined, values_on_host
from ..functional.context import relevance_share
from ..metrics import ContextScore
from ..relevance.explainer import Explainer
from ..relevance.explanation import Explanation
from ..relevance.trace import Trace
from ..sampling import ObjectId, Sample
from ..sampling.sample import group_by
from .objects import Matches, map_objects

#: One object's explanation, and its relevance under the rule for ranking.
_Scores = tuple[Explanation, dict[str, Tensor]]


@dataclass(frozen=True)
class Concept:
    """A channel, its mean share of the layer's relevance, and its context score (equation 8).

    ``sensitivity`` (equation 9) is None unless the monitor has ``sensitivity=True``.
    """

    index: int
    relevance: float
    context: float
    sensitivity: float | None = None


@dataclass(frozen=True)
class LayerConcepts:
    """``context`` is the layer's ``ContextScore``.

    It is NaN, and ``concepts`` is empty, if no relevance reached the layer. ``sensitivity`` is the
    mean of its concepts', weighted by their relevance, if that was asked for.
    """

    name: str
    context: float
    concepts: tuple[Concept, ...]
    sensitivity: float | None = None


@dataclass(frozen=True)
class ClassConcepts:
    """What a measurement found for one class, over this many ``objects``."""

    label: int
    name: str
    objects: int
    layers: tuple[LayerConcepts, ...]


class Sensitivity(NamedTuple):
    """The ``BackgroundSensitivity`` of a class's concepts in a layer, and their weighted mean."""

    layer: float
    concepts: Sequence[float]


class ExplainedClass:
    """The sampled objects of one class that the model found, and their scores."""

    def __init__(
        self, objects: Sequence[ObjectId], explanation: Explanation, ranking: Mapping[str, Tensor]
    ) -> None:
        self.objects = objects
        self.sensitivities: Mapping[str, Sensitivity] = {}
        # Shares, so that a large object counts no more than a small one.
        self._shares = {k: relevance_share(rows) for k, rows in ranking.items()}
        self._mean_shares = {layer: rows.nanmean(0) for layer, rows in self._shares.items()}
        self._layer_context = {k: _context(explanation, k, None) for k in self._shares}
        self._context = {k: _context(explanation, k, v.shape[1]) for k, v in self._shares.items()}

    def concept(self, layer: str, index: int) -> Concept:
        share, context = self._mean_shares[layer][index], self._context[layer][index]
        measured = self.sensitivities.get(layer)
        return Concept(
            index, float(share), float(context), measured.concepts[index] if measured else None
        )

    def summary(self, name: str, top: int) -> ClassConcepts:
        """With the ``top`` most relevant concepts of each layer."""
        layers = []
        for layer, shares in self._mean_shares.items():
            ranked = shares.argsort(descending=True, stable=True)[:top].tolist()
            concepts = tuple(self.concept(layer, index) for index in ranked if shares[index] > 0)
            context, measured = float(self._layer_context[layer]), self.sensitivities.get(layer)
            layers.append(
                LayerConcepts(layer, context, concepts, measured.layer if measured else None)
            )
        return ClassConcepts(self.objects[0].label, name, len(self.objects), tuple(layers))

    def most_relevant(
        self, layer: str, index: int, scenes: Mapping[bytes, Hashable]
    ) -> list[ObjectId]:
        """The objects in the order of the concept's share of their relevance, one a scene."""
        shares = dict(zip(self.objects, self._shares[layer][:, index].tolist(), strict=True))
        ranked = sorted((o for o in shares if shares[o] > 0), key=lambda o: -shares[o])
        return [own[0] for own in group_by(ranked, lambda each: scenes[each.image]).values()]


def _context(explanation: Explanation, layer: str, num_concepts: int | None) -> Tensor:
    # Every rank has all objects, so there is nothing to synchronise.
    metric = ContextScore(num_concepts, layer=layer, sync_on_compute=False)
    metric.update(explanation)
    scores: Tensor = metric.compute()
    return scores.view(-1)  # torchmetrics drops an axis of length one.


def explain_classes(
    explainer: Explainer, sample: Sample, per_class: int
) -> tuple[dict[int, ExplainedClass], int]:
    """The classes by label, and on how many images the model's scores were not finite."""

    def work(trace: Trace, matches: Matches) -> tuple[dict[ObjectId, _Scores], int]:
        own = list(matches.values())
        scores = Explanation.of(trace, own).scores_by_object()
        rankings = [each.relevance for each in scores]
        if trace.ranker is not None:
            tables = values_on_host(trace.ranking(own))
            rankings = [{k: v[n, None].clone() for k, v in tables.items()} for n in range(len(own))]
        pairs = zip(scores, rankings, strict=True)
        return dict(zip(matches, pairs, strict=True)), trace.is_finite.count(False)

    results = map_objects(explainer, sample, sample.first_objects(per_class), work, "Explaining")
    found = {each: scores for own, _ in results for each, scores in own.items()}
    classes = {}
    for label, own in sorted(group_by(sorted(found), lambda each: each.label).items()):
        explanations, rankings = zip(*map(found.__getitem__, own), strict=True)
        classes[label] = ExplainedClass(own, Explanation.join(explanations), joined(rankings))
    return classes, sum(not_finite for _, not_finite in results)
