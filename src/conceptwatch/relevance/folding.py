"""Canonisation, in the record only: what is one linear layer is explained as one.

Batch norm, frozen batch norm and layer scales are folded into the layer before them, and the
parallel branches of a RepVGG block are merged into one convolution.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from itertools import takewhile

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..batching import on_device
from ..tracing.tape import LAYER, VIEW, Node, value_of
from .rules.maps import Convolution
from .rules.mixing import batch_norm_terms
from .rules.weighted import WeightedLayer, read_layer

_UNCHANGED = frozenset({LAYER, "clone", "_to_copy"})


class Folding:
    """``layers`` maps a node to the linear layer that explains it.

    Relevance passes unchanged through the ``absorbed`` nodes, whose effect is in such a layer.
    ``ends`` maps each node of a folded chain to its last.
    """

    def __init__(self, path: list[Node]) -> None:
        self.layers: dict[Node, WeightedLayer] = {}
        self.absorbed: set[Node] = set()
        self.ends: dict[Node, Node] = {}
        self._branches: dict[Node, WeightedLayer] = {}
        self._readers: dict[Node, list[Node]] = defaultdict(list)
        for node in path:
            for source in node.inputs:
                self._readers[source].append(node)
        for node in path:
            if layer := read_layer(node):
                self._fold(node, layer)
            elif node.operation == "add" and len(node.inputs) == 2:
                self._merge(node)

    def _fold(self, start: Node, layer: WeightedLayer) -> None:
        chain, normalised = [start], False
        foldable = isinstance(layer.map, Convolution) or not layer.map.from_left
        while foldable and len(self._readers[chain[-1]]) == 1:
            node = self._readers[chain[-1]][0]
            if node.inputs != (chain[-1],):
                break
            if not _keeps_values(node):
                terms = _channel_affine(node, start)
                if terms is None:
                    break
                layer = _followed_by(layer, *terms)
                normalised = True
                self.absorbed.add(node)
            chain.append(node)
        self.layers[start] = layer
        same_layout = list(takewhile(lambda node: node.operation != VIEW, chain))
        self.ends.update(dict.fromkeys(same_layout, same_layout[-1]))
        # A watched branch has to stay a branch, or it would have no relevance of its own.
        if normalised and not any(node.operation in (LAYER, VIEW) for node in chain):
            self._branches[chain[-1]] = layer

    def _merge(self, node: Node) -> None:
        if node.arguments.get("alpha", 1) != 1 or any(s.shape != node.shape for s in node.inputs):
            return
        first, second = (self._branches.get(source) for source in node.inputs)
        first = first or _as_convolution(node.inputs[0], like=second)
        second = second or _as_convolution(node.inputs[1], like=first)
        if first and second and (merged := _sum_of(first, second)):
            self.layers[node] = self._branches[node] = merged


def _keeps_values(node: Node) -> bool:
    if node.operation == VIEW:
        return node.window.covers_memory
    return node.operation in _UNCHANGED


def _channel_affine(node: Node, start: Node) -> tuple[Tensor, Tensor] | None:
    """``node`` as scale and shift for each output channel of ``start``, if that is all it does."""
    assert start.channel_axis is not None
    source, channels = node.inputs[0], start.shape[start.channel_axis]
    axis = source.channel_axis
    if axis is None or source.shape[axis] != channels or source.shape != node.shape:
        return None
    if terms := batch_norm_terms(node):
        return terms if axis == 1 else None
    if node.operation not in ("mul", "div", "add", "sub") or node.arguments.get("rounding_mode"):
        return None
    operands = [node.arguments["self"], node.arguments["other"]]
    reversed_order = operands[0] is not source
    if operands[0] is operands[1] or node.arguments.get("alpha", 1) != 1:
        return None
    if reversed_order and node.operation in ("div", "sub"):
        return None
    constant = torch.as_tensor(value_of(operands[not reversed_order]), dtype=node.like.dtype)
    along = axis - len(node.shape)
    if constant.numel() != (constant.shape[along] if constant.ndim >= -along else 1):
        return None
    vector = on_device(constant, node.like.device).flatten().expand(channels)
    zeros, ones = torch.zeros_like(vector), torch.ones_like(vector)
    if node.operation in ("mul", "div"):
        return (vector.clone() if node.operation == "mul" else 1 / vector), zeros
    return ones, (vector if node.operation == "add" else -vector)


def _followed_by(layer: WeightedLayer, scale: Tensor, shift: Tensor) -> WeightedLayer:
    bias = layer.map.per_channel(shift).clone()
    if layer.bias is not None:
        bias = bias + layer.bias * layer.map.per_channel(scale)
    return replace(layer, bias=bias, scale=scale if layer.scale is None else layer.scale * scale)


def _as_convolution(node: Node, like: WeightedLayer | None) -> WeightedLayer | None:
    """A branch that is only a batch norm, as a 1×1 convolution grouped ``like`` its neighbour."""
    terms = batch_norm_terms(node)
    if terms is None or like is None or not isinstance(like.map, Convolution):
        return None
    per_group, axes = like.map.weight.shape[1], len(like.map.stride)
    identity = torch.eye(per_group).to(node.like).repeat(like.map.groups, 1)
    convolution = replace(
        like.map, weight=identity[(..., *[None] * axes)], stride=[1] * axes, padding=[0] * axes
    )
    return WeightedLayer(node.first, convolution, convolution.per_channel(terms[1]), terms[0])


def _sum_of(first: WeightedLayer, second: WeightedLayer) -> WeightedLayer | None:
    """One convolution for the sum of two, if they read the same tensor with centred kernels."""
    a, b = first.map, second.map
    if not (isinstance(a, Convolution) and isinstance(b, Convolution)):
        return None
    if first.source is not second.source or a.transposed or b.transposed:
        return None
    if (a.stride, a.groups) != (b.stride, b.groups) or not (_is_centred(a) and _is_centred(b)):
        return None
    wide = a if a.weight.shape[2:].numel() >= b.weight.shape[2:].numel() else b
    narrow = b if wide is a else a
    if narrow.dilation != wide.dilation and narrow.weight.shape[2:].numel() > 1:
        return None
    kernel = [max(sizes) for sizes in zip(a.weight.shape[2:], b.weight.shape[2:], strict=True)]

    def widened(convolution: Convolution, scale: Tensor | None) -> Tensor:
        margins = [(k - n) // 2 for k, n in zip(kernel, convolution.weight.shape[2:], strict=True)]
        return pad(
            convolution.scaled(scale), [m for margin in margins[::-1] for m in (margin,) * 2]
        )

    assert first.bias is not None and second.bias is not None
    merged = replace(
        wide,
        weight=widened(a, first.scale) + widened(b, second.scale),
        padding=[gap * (size // 2) for gap, size in zip(wide.dilation, kernel, strict=True)],
    )
    return WeightedLayer(first.source, merged, first.bias + second.bias)


def _is_centred(convolution: Convolution) -> bool:
    axes = zip(convolution.weight.shape[2:], convolution.padding, convolution.dilation, strict=True)
    return all(size % 2 == 1 and padding == gap * (size // 2) for size, padding, gap in axes)
