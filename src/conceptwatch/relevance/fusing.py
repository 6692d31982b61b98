"""Convolutions as a replay runs them: with batch norm and ReLU, and only over what changed."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from ..tracing.tape import LAYER, Node
from .rules.maps import Convolution, channels_last
from .rules.mixing import batch_norm_terms
from .rules.parts import parts_of
from .rules.weighted import read_layer


@dataclass(frozen=True)
class FusedConvolution:
    """It computes ``last`` from ``sources``, each of which has one of the ``maps``.

    ``rest`` is what the unchanged part of a concatenated input adds, such as a UNet's skip.
    """

    last: Node
    sources: Sequence[Node]
    maps: Sequence[Convolution]
    bias: Tensor
    rest: Tensor | None

    def __call__(self, changed: Mapping[Node, Tensor]) -> Tensor:
        count = max(map(len, changed.values()))
        inputs = (channels_last(changed[s].expand(count, *s.shape)) for s in self.sources)
        batch = self.maps[0].apply(next(inputs), self.bias)
        for linear, further in zip(self.maps[1:], inputs, strict=True):
            batch += linear.apply(further)
        if self.rest is not None:
            batch += self.rest
        return batch.relu_() if self.last.operation == "relu" else batch


def fused(
    node: Node,
    readers: Mapping[Node, Sequence[Node]],
    changed: Collection[Node],
    ends: Collection[int],
) -> FusedConvolution | None:
    """None unless ``node`` is a 2-D convolution. Nothing is fused past a node in ``ends``."""
    layer = read_layer(node) if len(node.shape) == 4 and not node.conditions else None
    if layer is None or not isinstance(layer.map, Convolution):
        return None
    last, scale = node, node.like.new_ones(node.shape[1])
    bias = torch.zeros_like(scale) if layer.bias is None else layer.bias.flatten()
    while last.index not in ends and last.operation != "relu" and len(readers[last]) == 1:
        [reader] = readers[last]
        if reader.inputs == (last,) and (terms := batch_norm_terms(reader)):
            scale, bias = scale * terms[0], bias * terms[0] + terms[1]
        elif reader.operation not in (LAYER, "relu"):
            break
        last = reader
    sources, maps, still = [], [], []
    for part in parts_of(layer.source, layer.map):
        linear = part.with_kernel(part.kernel(part.map.scaled(scale)))
        assert isinstance(linear, Convolution)
        if part.source in changed:
            sources.append(part.source)
            maps.append(linear)
        else:
            still.append(linear.apply(channels_last(part.source.tensor[None])))
    return FusedConvolution(
        last, sources, maps, bias, reduce(Tensor.add_, still) if still else None
    )
