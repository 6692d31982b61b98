"""A convolution of joined or enlarged maps, as a sum of convolutions of the maps themselves.

A decoder's largest tensors are such copies. This way they are never formed again, and a 3×3 kernel
on a doubled map needs 4 of its 9 products.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from ...tracing.tape import Node, varies
from .maps import Convolution, WeightedMap


@dataclass(frozen=True)
class Part:
    """``map`` is the layer's, cut to the channels of ``source``, which is ``doubled`` before it."""

    source: Node
    map: WeightedMap
    doubled: bool = False

    def kernel(self, weight: Tensor) -> Tensor:
        """``weight`` as it acts on the source: the taps that meet copies of one value are added."""
        if not self.doubled:
            return weight
        sums = avg_pool2d(weight.flip(2, 3), 2, stride=1, padding=1, divisor_override=1)
        return sums.transpose(0, 1).contiguous(memory_format=torch.channels_last)

    def with_kernel(self, kernel: Tensor) -> WeightedMap:
        if not self.doubled:
            return self.map.with_weight(kernel)
        assert isinstance(self.map, Convolution)
        sizes = zip(self.map.weight.shape[2:], self.map.padding, strict=True)
        padding = [size - 1 - margin for size, margin in sizes]
        return Convolution(kernel, [2, 2], padding, [1, 1], True, [0, 0], 1, self.source.shape[2:])


def parts_of(source: Node, whole: WeightedMap) -> list[Part]:
    """``whole(source)`` is the sum of these."""
    is_on_maps = len(source.shape) == 4 and not source.raw
    if not (is_on_maps and isinstance(whole, Convolution)) or whole.transposed or whole.groups > 1:
        return [Part(source, whole)]
    pieces, parts = _pieces(source), []
    for piece, end in zip(pieces, accumulate(each.shape[1] for each in pieces), strict=True):
        own = whole.with_weight(whole.weight[:, end - piece.shape[1] : end])
        doubled = _is_doubled(piece) and _gains_on(piece.first, whole)
        parts.append(Part(piece.first if doubled else piece, own, doubled))
    return parts


def _pieces(node: Node) -> list[Node]:
    if node.operation != "cat" or node.arguments.get("dim", 0) % 4 != 1:
        return [node]
    is_separable = all(
        varies(piece) and 0 not in piece.shape and piece.like.dtype == node.like.dtype
        for piece in node.first
    )
    return node.first if is_separable else [node]


def _is_doubled(node: Node) -> bool:
    return (
        node.operation == "upsample_nearest2d"
        and node.shape[2:] == tuple(2 * size for size in node.first.shape[2:])
        and {node.arguments.get(name) for name in ("scales_h", "scales_w")} <= {None, 2}
    )


def _gains_on(small: Node, layer: Convolution) -> bool:
    """The kernel grows, which costs more than it saves on a map with few pixels."""
    sizes = zip(layer.weight.shape[2:], layer.padding, strict=True)
    return (
        {*layer.stride, *layer.dilation} == {1}
        and all(margin < size for size, margin in sizes)
        and small.shape[2] * small.shape[3] >= len(layer.weight)
    )
