"""Where on the image each neuron of a layer lies, so that tokens and windows become maps."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..tracing.tape import (
    CONVOLUTIONS,
    DEFORMABLE,
    IMAGE,
    MATRIX_PRODUCTS,
    VIEW,
    WRITE,
    Node,
    ancestry,
    varies,
)
from .layers import Layer
from .rules.weighted import factors

_MOVING = frozenset(
    {"cat", "stack", "roll", "flip", "constant_pad_nd", "repeat", "im2col"}
    | {"pixel_shuffle", "pixel_unshuffle"}
)
# Positions that agree to so many digits are one row or column.
_DIGITS = 4


@dataclass(frozen=True)
class Grid:
    """``order`` is copies × rows × columns: where each cell stands among a channel's values.

    There are several copies if the model runs parts of an image, such as two dates, as a batch.
    None means that the values are laid out as a map already.
    """

    order: Tensor | None

    def maps(self, arranged: Tensor) -> Tensor:
        """What ``Layer.arranged`` gives → rows × images × maps × height × width."""
        if self.order is None:
            return arranged.reshape(*arranged.shape[:3], *arranged.shape[-2:])
        return arranged.flatten(3)[..., self.order].transpose(2, 3).flatten(2, 3)


def grid_of(node: Node, layer: Layer) -> Grid | None:
    """None if ``node`` is no map of the image. Class tokens and queries are left out."""
    has_channels_first = node.channel_axis == 1 or (node.raw and layer.axes[node.index] == 1)
    if len(node.shape) == 4 and node.shape[0] == layer.images and has_channels_first:
        is_cut_out = any("roi_" in each.operation for each in ancestry(node))
        return None if is_cut_out else Grid(None)
    if len(node.shape) < 2:
        return None
    own = layer.arranged(node.index, _positions(node))[:, 0].flatten(2)
    down, across = _mean(own, 1)[:, 0].cpu().round(decimals=_DIGITS)
    known = (down > 0).nonzero()[:, 0]
    (rows, row), (columns, column) = (n[known].unique(return_inverse=True) for n in (down, across))
    cells = row * len(columns) + column
    counts = cells.bincount(minlength=len(rows) * len(columns))
    if len(counts) < 2 or counts.min() != counts.max():
        return None
    order = known[cells.argsort(stable=True)].view(len(rows), len(columns), -1)
    return Grid(order.movedim(2, 0).to(node.like.device))


def _positions(last: Node) -> Tensor:
    """2 × the node's shape: down and across, as shares of the image. 0 where there is none."""
    found: dict[Node, Tensor] = {}
    path = ancestry(last, sources=lambda node: () if _is_map(node) else node.inputs)
    last_reader = {source: node for node in path for source in node.inputs}
    for node in path:
        found[node] = _from_sources(node, found).expand(2, *node.shape)
        for source in node.inputs:
            if last_reader[source] is node:
                found.pop(source, None)
    return found[last]


def _is_map(node: Node) -> bool:
    is_resampled = "pool2d" in node.operation or "upsample" in node.operation
    return len(node.shape) == 4 and (
        node.operation in {IMAGE, DEFORMABLE, *CONVOLUTIONS} or is_resampled
    )


def _from_sources(node: Node, found: dict[Node, Tensor]) -> Tensor:
    nowhere = node.like.new_zeros((), dtype=torch.float32)
    if _is_map(node):
        lines = ((torch.arange(n, device=nowhere.device) + 0.5) / n for n in node.shape[2:])
        return torch.stack(torch.meshgrid(*lines, indexing="ij"))[:, None, None]
    if node.operation == VIEW and node.inputs:
        return node.window.read(node.first.window.spread(found[node.first]))
    if node.operation == WRITE:
        memory = nowhere.new_zeros(2, node.window.span)
        for part in node.inputs:
            part.window.read(memory).copy_(found[part])
        return node.window.read(memory)
    if node.operation in MATRIX_PRODUCTS:
        # Attention's result lies where its queries do.
        left, right = factors(node)
        return _mean(found[left], -1) if varies(left) else _mean(found.get(right, nowhere), -2)
    if node.operation in _MOVING:
        move = node.bind(node.inputs, lambda constant: nowhere.expand_as(constant))
        return torch.stack([move(*(found[s][axis] for s in node.inputs)) for axis in (0, 1)])
    alike = [found[source] for source in node.inputs if source.shape == node.shape]
    return torch.where(alike[0] > 0, alike[0], alike[-1]) if alike else nowhere


def _mean(positions: Tensor, axis: int) -> Tensor:
    known = (positions > 0).sum(axis, keepdim=True).clamp(min=1)
    return (positions.sum(axis, keepdim=True, dtype=torch.float64) / known).float()
