"""The three estimators of equation 8, for the objects of one image."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from ..errors import SetupError
from ..functional.context import background_share, object_context
from ..tasks import Mask, Match
from ..tasks.rle import decode_masks
from ..tracing.tape import WEIGHTED, Node
from .attribution import Attribution
from .graph import Graph
from .layers import Layer
from .recipe import Recipe, Rule

_HEATMAPS_AT_ONCE = 32
#: (matches, ``Attribution.relevance(matches)``) → objects × channels for each layer.
Estimator = Callable[[Sequence[Match], Mapping[int, Tensor]], dict[str, Tensor]]


def channel_sums(layer: Layer, maps: Mapping[int, Tensor], blank: Tensor) -> Tensor:
    """objects × channels, summed over the layer's nodes. ``blank`` has one entry an object."""
    total = blank.new_zeros(len(blank), layer.channels)
    for node in layer.axes:
        if node in maps:
            total += layer.per_channel(node, maps[node])
    return total


class OnePass:
    """The heatmap estimator for all concepts at once. Exact only if no heatmap can be negative.

    Propagation is linear, so the mass that relevance ``R`` leaves in a mask is ``⟨R, s⟩``, where
    ``s`` is the mask pushed up through the transposed rules.
    """

    def __init__(self, attribution: Attribution, like: Tensor) -> None:
        self._graph, self._layers, self._like = attribution.graph, attribution.layers, like
        self._valid_shares: dict[int, Tensor] = {}

    def __call__(
        self, matches: Sequence[Match], relevance: Mapping[int, Tensor]
    ) -> dict[str, Tensor]:
        count = len(matches)
        masks = [match.background for match in matches]
        if not relevance.keys() <= self._valid_shares.keys():
            masks.append(matches[0].valid)
        batch = _as_images(masks, self._graph, self._like)
        masses = {
            name: batch.new_zeros(2, count, layer.channels) for name, layer in self._layers.items()
        }
        for node, shares in self._graph.jvp(batch, relevance.keys()):
            if len(shares) > count:
                self._valid_shares[node] = shares[count:].clone()
            for name, layer in self._layers.items():
                if node in layer.axes:
                    for side, share in enumerate((shares[:count], self._valid_shares[node])):
                        masses[name][side] += layer.per_channel(node, relevance[node] * share)
        return {name: background_share(*pair) for name, pair in masses.items()}


def per_concept(
    attribution: Attribution,
    like: Tensor,
    most: int | None,
    matches: Sequence[Match],
    relevance: Mapping[int, Tensor],
) -> dict[str, Tensor]:
    """The heatmap estimator for signed rules: a pass for each of the ``most`` relevant concepts."""
    scores = {}
    for name, layer in attribution.layers.items():
        sums = channel_sums(layer, relevance, like.new_zeros(len(matches)))
        ranked = sums.argsort(dim=1, descending=True, stable=True)[:, :most]
        scores[name] = torch.full_like(sums, torch.nan)
        for row, match in enumerate(matches):
            own = {node: batch[row : row + 1] for node, batch in relevance.items()}
            for start in range(0, ranked.shape[1], _HEATMAPS_AT_ONCE):
                concepts = ranked[row, start : start + _HEATMAPS_AT_ONCE]
                maps = attribution.concept_heatmaps(match, name, concepts, own)
                scores[name][row, concepts] = heatmap_context(maps, match)
    return scores


def heatmap_context(heatmaps: Tensor, match: Match) -> Tensor:
    """The context score of each of an object's heatmaps (count × height × width)."""
    background, valid = decode_masks([match.background, match.valid], heatmaps.device)
    return object_context(heatmaps[None], background[None], ~valid[None])[0]


class Latent:
    """The estimators that shrink the masks to a layer's own relevance or activation maps."""

    def __init__(self, attribution: Attribution, path: list[Node], use_activations: bool) -> None:
        graph, self._layers = attribution.graph, attribution.layers
        self._like = path[-1].like
        first_layer = next(node for node in path if node.operation in WEIGHTED)
        self._preparation = Graph(first_layer.inputs[0], path[0], Recipe(Rule()))
        # A convolution's activation is taken after the batch norm that was folded into it.
        nodes = {node.index: node for node in path}
        self._activations = None
        if use_activations:
            self._activations = {
                node: nodes[graph.folded_into.get(node, node)].tensor[None]
                for layer in self._layers.values()
                for node in layer.axes
            }
        for name, layer in self._layers.items():
            shapes = [graph.shapes[node] for node in layer.axes]
            if any(len(shape) != 4 or shape[0] != 1 for shape in shapes):
                raise SetupError(
                    f"The layer {name!r} has the output {shapes[0]}, which is no map of the image. "
                    "Use estimator='heatmap' for it."
                )

    def __call__(
        self, matches: Sequence[Match], relevance: Mapping[int, Tensor]
    ) -> dict[str, Tensor]:
        maps = relevance if self._activations is None else self._activations
        masks = self._as_the_network_sees([m.background for m in matches] + [matches[0].valid])
        scores = {}
        for name, layer in self._layers.items():
            background = total = masks.new_zeros(len(matches), layer.channels)
            for node, axis in layer.axes.items():
                if node in maps:
                    positive = maps[node].movedim(axis + 1, 2)[:, 0].clamp(min=0)
                    small = adaptive_avg_pool2d(masks, (positive.shape[2], positive.shape[3]))
                    background = background + (positive * small[:-1]).sum((2, 3))
                    total = total + (positive * small[-1:]).sum((2, 3))
            scores[name] = background_share(background, total)
        return scores

    def _as_the_network_sees(self, masks: list[Mask]) -> Tensor:
        """batch × 1 × height × width, after any resizing and padding inside the model."""
        graph = self._preparation
        [(_, moved)] = graph.jvp(_as_images(masks, graph, self._like), [graph.scores])
        return moved.flatten(1, -3).mean(1, keepdim=True)


def _as_images(masks: list[Mask], graph: Graph, like: Tensor) -> Tensor:
    return decode_masks(masks, like.device).to(like)[:, None].expand(-1, *graph.shapes[graph.image])
