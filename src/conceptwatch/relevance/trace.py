"""A recorded batch, from which its objects can be explained."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..batching import on_device
from ..tasks import Annotation, Match, Prediction
from ..tracing.tape import Node, ancestry
from .attribution import Attribution
from .context import Estimator
from .rows import Rows

#: A layer and a channel.
ConceptId = tuple[str, int]


@dataclass(frozen=True)
class Trace:
    """The first six have one entry an image. ``Match.image`` is a place among those.

    Attributes:
        places: where the images stand in the batch that was to be explained.
        is_finite: whether an image's scores are.
        outputs: the scores' nodes. They hold the record only if it is to be replayed.
    """

    places: range
    images: Sequence[Tensor]
    annotations: Sequence[Annotation]
    predictions: Sequence[Prediction]
    is_finite: Sequence[bool]
    outputs: Sequence[Node]
    probabilities: bool
    matches: list[Match]
    attribution: Attribution
    estimator: Estimator
    ranker: Attribution | None

    @property
    def like(self) -> Tensor:
        return self.attribution.graph.like

    def seed_for(self, match: Match, seed: int) -> int:
        """One for each object, whichever images share its batch."""
        return (seed + 1_000_003 * self.places[match.image] + 10_007 * match.slot) % 2**63

    def relevance(self, matches: Sequence[Match]) -> dict[str, Tensor]:
        """Concept relevance: objects × channels for each layer."""
        return {name: both[:, 0] for name, both in self._scores(matches, False).items()}

    def scores(self, matches: Sequence[Match]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """That, and likewise the context scores."""
        found = self._scores(matches, True)
        # With no background to lie on, the share that does is unknown.
        is_known = torch.tensor([match.background.area > 0 for match in matches], dtype=torch.bool)
        is_known = on_device(is_known, self.like.device)[:, None]
        context = {name: both[:, 1].where(is_known, torch.nan) for name, both in found.items()}
        return {name: both[:, 0] for name, both in found.items()}, context

    def ranking(self, matches: Sequence[Match]) -> dict[str, Tensor]:
        """``relevance`` under the method's rule for ranking."""
        return replace(self, attribution=self.ranker or self.attribution).relevance(matches)

    def responses(self, concept: ConceptId) -> list[tuple[Tensor, Tensor, Tensor]]:
        """For each image: how active the concept is, where on the image, and its peak's field.

        This needs the record, and no object.
        """
        (name, channel), attribution = concept, self.attribution
        nodes = {node.index: node for node in ancestry(*self.outputs)}
        with attribution.isolated():
            maps = {n: nodes[n].tensor[None].clamp(min=0) for n in attribution.layers[name].axes}
            channels = torch.full((1, len(self.places)), channel, device=self.like.device)
            activity = attribution.channel_sums(name, maps, 1)[0, :, channel]
            # Not a composite's own, which starts from the scores.
            [heatmaps] = Attribution.heatmaps(
                attribution, [], attribution.passing(name, channels), maps
            )
            [fields] = attribution.receptive_fields(name, channels, maps)
        return list(zip(activity, heatmaps, fields, strict=True))

    def heatmaps(
        self,
        matches: Sequence[Match],
        concepts: Sequence[Sequence[ConceptId | None]],
        of_peaks: bool = False,
    ) -> list[dict[ConceptId | None, Tensor]]:
        """For each object, the heatmaps of its ``concepts``. None is the whole explanation.

        ``of_peaks`` gives those of each concept's most relevant neuron alone.
        """
        rows, attribution = Rows(matches), self.attribution
        found: list[dict[ConceptId | None, Tensor]] = [{} for _ in matches]
        with attribution.isolated():
            for row in range(len(rows)):
                places = rows.places(slice(row, row + 1))
                objects = [matches[place] for place in places]
                known = attribution.relevance(Rows(objects))
                for layer in attribution.layers:
                    own = {n: [c for c in concepts[n] if c and c[0] == layer] for n in places}
                    if not (most := max(map(len, own.values()))):
                        continue
                    table = torch.zeros(most, len(self.places), dtype=torch.long)
                    for n, wanted in own.items():
                        table[: len(wanted), matches[n].image] = torch.tensor(
                            [c for _, c in wanted]
                        )
                    channels = on_device(table, self.like.device)
                    if of_peaks:
                        maps = attribution.receptive_fields(layer, channels, known)
                    else:
                        maps = attribution.heatmaps(
                            objects, attribution.passing(layer, channels), known
                        )
                    for n, wanted in own.items():
                        found[n] |= zip(wanted, maps[:, matches[n].image], strict=False)
                if wholes := [place for place in places if None in concepts[place]]:
                    [maps] = attribution.heatmaps(objects, {})
                    for place in wholes:
                        found[place][None] = maps[matches[place].image]
        return found

    def _scores(self, matches: Sequence[Match], with_context: bool) -> dict[str, Tensor]:
        attribution, layers = self.attribution, self.attribution.layers
        if not matches:
            return {name: self.like.new_zeros(0, 2, each.channels) for name, each in layers.items()}

        def score(rows: Rows, places: list[int]) -> dict[str, Tensor]:
            maps, index = attribution.relevance(rows), rows.index(self.like.device)
            tables = [{name: attribution.channel_sums(name, maps, len(rows)) for name in layers}]
            if with_context:
                tables.append(self.estimator(rows, maps))
            return {name: torch.stack([each[name] for each in tables], 2)[index] for name in layers}

        with attribution.isolated():
            return Rows(matches).map(score, attribution.graph.batch_size)
