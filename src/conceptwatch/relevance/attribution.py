"""Relevance and heatmaps for the objects of one image."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ..errors import SetupError
from ..tasks import Match
from .graph import Graph
from .layers import Layer
from .rules.elementwise import sign_of

#: For each conditioned layer, batch × channels: true for the concepts that pass in that row.
Conditions = Mapping[str, Tensor]


class Attribution:
    """Propagates by the rules, through the recorded graph.

    ``relevance`` and ``heatmaps`` are all that the context scores and pictures need.
    """

    def __init__(self, graph: Graph, layers: dict[str, Layer], scores: Tensor) -> None:
        self.graph, self.layers = graph, layers
        self._blank = scores.new_zeros(()).expand_as(scores)
        # Signed rules divide by the score. Evidence for a class counts even if its logit is < 0.
        self._signs = sign_of(scores) if graph.rule.follows_sign else None

    def relevance(self, matches: Sequence[Match]) -> dict[int, Tensor]:
        """objects × node's shape, for each node of a layer that relevance reaches."""
        nodes = {node for layer in self.layers.values() for node in layer.axes}
        return dict(self.graph.backward(self._start(matches), nodes))

    def heatmaps(
        self, match: Match, conditions: Conditions, known: Mapping[int, Tensor] | None = None
    ) -> Tensor:
        """Equation 3: batch × height × width. ``known`` may give this object's ``relevance``."""
        order = self.from_output_to_input(conditions)
        if not order:
            return self._at_image(self._start([match]), 1)
        top = self.layers[order[0]]
        if known is None:
            known = dict(self.graph.backward(self._start([match]), top.axes))
        reached = {node: known[node] for node in top.axes if node in known}

        def filtered(part: slice) -> Tensor:
            return self._filtered(reached, order, {k: v[part] for k, v in conditions.items()})

        return torch.cat([*self.graph.batch_size.map(filtered, len(conditions[order[0]]))])

    def concept_heatmaps(
        self,
        match: Match,
        layer: str,
        concepts: Tensor,
        known: Mapping[int, Tensor] | None = None,
    ) -> Tensor:
        """concepts × height × width."""
        channels = torch.arange(self.layers[layer].channels, device=concepts.device)
        return self.heatmaps(match, {layer: concepts[:, None] == channels}, known)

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
            return relevance.sum(1)
        return self._blank.new_zeros(count, *self.graph.shapes[self.graph.image][1:])

    def _start(self, matches: Sequence[Match]) -> dict[int, Tensor]:
        start = start_relevance(matches, self._blank)
        return {self.graph.scores: start if self._signs is None else start.mul_(self._signs)}


def start_relevance(matches: Sequence[Match], scores: Tensor) -> Tensor:
    """objects × the scores' shape: where each object's relevance starts."""
    start = scores.new_zeros(len(matches), *scores.shape)
    for row, match in zip(start, matches, strict=True):
        row[match.index] = match.start
    return start
