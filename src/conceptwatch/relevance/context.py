"""The three estimators of equation 8, for the objects of a recorded batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from ..errors import SetupError
from ..functional.context import background_share
from ..tasks import Mask
from ..tasks.rle import decode_masks
from ..tracing.tape import WEIGHTED, Node
from .attribution import Attribution
from .graph import Graph
from .positions import grid_of
from .recipe import Recipe, Rule
from .rows import Rows

_HEATMAPS_AT_ONCE = 32

#: (rows, their ``Attribution.relevance``) → rows × images × channels for each layer.
Estimator = Callable[[Rows, Mapping[int, Tensor]], dict[str, Tensor]]


class OnePass:
    """The heatmap estimator for all concepts at once. Exact only if no heatmap can be negative.

    Propagation is linear, so the mass that relevance ``R`` leaves in a mask is ``⟨R, s⟩``, where
    ``s`` is the mask pushed up through the transposed rules.
    """

    def __init__(self, attribution: Attribution, valid: Sequence[Mask]) -> None:
        self._graph, self._layers, self._valid = attribution.graph, attribution.layers, valid
        self._valid_shares: dict[int, Tensor] = {}

    def __call__(self, rows: Rows, relevance: Mapping[int, Tensor]) -> dict[str, Tensor]:
        count, is_first = len(rows), not relevance.keys() <= self._valid_shares.keys()
        masks = _masks(rows, self._valid, self._graph.like, is_first)
        masses = {
            name: masks.new_zeros(2, count, len(self._valid), layer.channels)
            for name, layer in self._layers.items()
        }
        for node, shares in self._graph.jvp(_as_images(masks, self._graph), relevance.keys()):
            if is_first:
                self._valid_shares[node] = shares[count:].clone()
            for name, layer in self._layers.items():
                if node in layer.axes:
                    for side, share in enumerate((shares[:count], self._valid_shares[node])):
                        masses[name][side] += layer.per_channel(node, relevance[node] * share)
        return {name: background_share(*pair) for name, pair in masses.items()}


def per_concept(
    attribution: Attribution,
    valid: Sequence[Mask],
    most: int | None,
    rows: Rows,
    relevance: Mapping[int, Tensor],
) -> dict[str, Tensor]:
    """The heatmap estimator for signed rules: a pass for each of the ``most`` relevant concepts."""
    scores, masks = {}, _masks(rows, valid, attribution.graph.like)
    for name in attribution.layers:
        sums = attribution.channel_sums(name, relevance, len(rows))
        ranked = sums.argsort(dim=2, descending=True, stable=True)[..., :most]
        scores[name] = torch.full_like(sums, torch.nan)
        for row in range(len(rows) if most != 0 else 0):
            own = {node: batch[row : row + 1] for node, batch in relevance.items()}
            matches = [rows.matches[place] for place in rows.places(slice(row, row + 1))]
            for concepts in ranked[row].split(_HEATMAPS_AT_ONCE, 1):
                maps = attribution.heatmaps(matches, attribution.passing(name, concepts.T), own)
                context = heatmap_context(maps, masks[row], masks[-1])
                scores[name][row].scatter_(1, concepts, context.T)
    return scores


def heatmap_context(heatmaps: Tensor, background: Tensor, valid: Tensor) -> Tensor:
    """Equation 8 over the last two axes."""
    positive = heatmaps.clamp(min=0)
    return background_share(*((positive * mask).sum((-2, -1)) for mask in (background, valid)))


class Latent:
    """The estimators that shrink the masks to a layer's own relevance or activation maps."""

    def __init__(
        self, attribution: Attribution, valid: Sequence[Mask], path: list[Node], activations: bool
    ) -> None:
        graph, self._layers, self._valid = attribution.graph, attribution.layers, valid
        first_layer = next(node for node in path if node.operation in WEIGHTED)
        self._preparation = Graph(first_layer.inputs[:1], path[0], Recipe(Rule()))
        # A convolution's activation is taken after the batch norm that was folded into it.
        nodes = {node.index: node for node in path}
        self._activations = None
        if activations:
            self._activations = {
                node: nodes[graph.folded_into.get(node, node)].tensor[None]
                for layer in self._layers.values()
                for node in layer.axes
            }
        self._grids = {}
        for name, layer in self._layers.items():
            for node in layer.axes:
                if (grid := grid_of(nodes[node], layer)) is None:
                    raise SetupError(
                        f"The layer {name!r} has the output {graph.shapes[node]}, which is no map "
                        "of the image. Use estimator='heatmap' for it."
                    )
                self._grids[node] = grid

    def __call__(self, rows: Rows, relevance: Mapping[int, Tensor]) -> dict[str, Tensor]:
        maps = relevance if self._activations is None else self._activations
        masks, scores = self._as_the_network_sees(rows), {}
        for name, layer in self._layers.items():
            background = total = masks.new_zeros(len(rows), len(self._valid), layer.channels)
            for node in layer.axes.keys() & maps.keys():
                positive = self._grids[node].maps(layer.arranged(node, maps[node])).clamp(min=0)
                positive = torch.unflatten(positive, 2, (-1, layer.channels)).sum(2)
                small = adaptive_avg_pool2d(masks, (positive.shape[3], positive.shape[4]))
                background = background + (positive * small[:-1, :, None]).sum((3, 4))
                total = total + (positive * small[-1:, :, None]).sum((3, 4))
            scores[name] = background_share(background, total)
        return scores

    def _as_the_network_sees(self, rows: Rows) -> Tensor:
        """``_masks`` after any resizing and padding inside the model."""
        graph = self._preparation
        masks = _masks(rows, self._valid, graph.like)
        [(_, moved)] = graph.jvp(_as_images(masks, graph), graph.outputs)
        return moved.reshape(*masks.shape[:2], -1, *moved.shape[-2:]).mean(2)


def _masks(rows: Rows, valid: Sequence[Mask], like: Tensor, with_valid: bool = True) -> Tensor:
    """rows × images × height × width: each object's background, and last the valid pixels."""
    table = [list(valid) for _ in range(len(rows) + with_valid)]
    for row, match in zip(rows.numbers, rows.matches, strict=True):
        table[row][match.image] = match.background
    planes = decode_masks([mask for row in table for mask in row], like.device)
    return torch.unflatten(planes.to(like), 0, (-1, len(valid)))


def _as_images(masks: Tensor, graph: Graph) -> Tensor:
    return masks[:, :, None].expand(-1, *graph.shapes[graph.image])
