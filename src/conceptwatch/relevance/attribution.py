"""Relevance and heatmaps for the objects of a recorded batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import pairwise

import torch
from torch import Tensor

from ..errors import SetupError
from ..isolation import isolated
from ..tasks import Match
from .graph import Graph
from .layers import Layer
from .rows import Rows

#: For each conditioned layer, rows × images × channels: true for the concepts that pass.
Conditions = Mapping[str, Tensor]


class Attribution:
    """Propagates by the rules, through the recorded graph.

    ``relevance`` and ``heatmaps`` are all that the context scores and pictures need.
    """

    def __init__(self, graph: Graph, layers: dict[str, Layer], scores: Sequence[Tensor]) -> None:
        self.graph, self.layers, self.images = graph, layers, len(scores)
        # Signed rules divide by the score. Evidence for a class counts even if its logit is < 0.
        self._is_negative = [each < 0 for each in scores] if graph.rule.follows_sign else None

    def isolated(self) -> AbstractContextManager[None]:
        """All work has to be done inside this. Only z⁺ can bear TF32."""
        return isolated(self.graph.like.device, exact=not self.graph.rule.non_negative)

    def relevance(self, rows: Rows) -> dict[int, Tensor]:
        """rows × node's shape, for each node of a layer that relevance reaches."""
        nodes = {node for layer in self.layers.values() for node in layer.axes}
        return dict(self.graph.backward(self._start(rows), nodes))

    def channel_sums(self, layer: str, maps: Mapping[int, Tensor], rows: int) -> Tensor:
        """rows × images × channels, summed over the layer's nodes."""
        found = self.layers[layer]
        total = self.graph.like.new_zeros(rows, self.images, found.channels)
        for node in found.axes.keys() & maps.keys():
            total += found.per_channel(node, maps[node])
        return total

    def heatmaps(
        self,
        matches: Sequence[Match],
        conditions: Conditions,
        known: Mapping[int, Tensor] | None = None,
    ) -> Tensor:
        """Equation 3 for objects of different images: conditions' rows × images × height × width.

        ``known`` may give their ``relevance``.
        """
        order = self.from_output_to_input(conditions)
        if not order:
            return self._at_image(self._start(Rows(matches)), 1)
        top = self.layers[order[0]]
        if known is None:
            known = dict(self.graph.backward(self._start(Rows(matches)), top.axes))
        reached = {node: known[node] for node in top.axes if node in known}

        def filtered(part: slice) -> Tensor:
            return self._filtered(reached, order, {k: v[part] for k, v in conditions.items()})

        return torch.cat([*self.graph.batch_size.map(filtered, len(conditions[order[0]]))])

    def passing(self, layer: str, concepts: Tensor) -> Conditions:
        """For one concept at a time. ``concepts`` has a channel for each of rows × images."""
        channels = torch.arange(self.layers[layer].channels, device=concepts.device)
        return {layer: concepts[..., None] == channels}

    def receptive_fields(self, layer: str, concepts: Tensor, maps: Mapping[int, Tensor]) -> Tensor:
        """The heatmaps of the one neuron of each such concept at which ``maps`` are largest."""
        found, chosen = self.layers[layer], self.passing(layer, concepts)[layer]

        def run(rows: slice) -> Tensor:
            starts = {n: found.select(n, maps[n], chosen[rows]) for n in found.axes if n in maps}
            found.keep_peaks(starts)
            return self._at_image(starts, len(chosen[rows]))

        return torch.cat([*self.graph.batch_size.map(run, len(chosen))])

    def from_output_to_input(self, conditions: Conditions) -> list[str]:
        order = sorted(conditions, key=lambda name: -max(self.layers[name].axes))
        for later, earlier in pairwise(order):
            if not self.graph.depends_on(self.layers[later].axes, self.layers[earlier].axes):
                raise SetupError(
                    f"No path leads through both {earlier!r} and {later!r}, so no relevance meets "
                    "both conditions. Ask for their heatmaps one at a time."
                )
        return order

    def _filtered(
        self, relevance: Mapping[int, Tensor], order: list[str], conditions: Conditions
    ) -> Tensor:
        # Propagation restarts at each layer, so nothing that went around it is included.
        for position, name in enumerate(order):
            layer = self.layers[name]
            if position:
                relevance = dict(self.graph.backward(relevance, layer.axes))
            relevance = {n: layer.select(n, r, conditions[name]) for n, r in relevance.items()}
        return self._at_image(relevance, len(conditions[order[0]]))

    def _at_image(self, starts: Mapping[int, Tensor], count: int) -> Tensor:
        for _, relevance in self.graph.backward(starts, [self.graph.image]):
            return relevance.sum(2)
        size = self.graph.shapes[self.graph.image][2:]
        return self.graph.like.new_zeros(count, self.images, *size)

    def _start(self, rows: Rows) -> dict[int, Tensor]:
        def signed(match: Match) -> Tensor:
            if self._is_negative is None:
                return match.start
            return torch.where(
                self._is_negative[match.image][match.index], -match.start, match.start
            )

        pairs = zip(rows.numbers, rows.matches, strict=True)
        return self.graph.starts(len(rows), ((n, m.image, m.index, signed(m)) for n, m in pairs))
