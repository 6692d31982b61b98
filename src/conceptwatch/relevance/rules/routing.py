"""Operations that only move or select values: relevance goes back where each value came from."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ...tracing.tape import VIEW, WRITE, Node, varies
from ..recipe import Recipe
from .derivative import Derivative
from .maps import LinearMap, Operation
from .registry import no_rule, rule_for
from .step import Step


@rule_for("index", "_unsafe_index", "index_select", "gather", "masked_select", "take")
@rule_for("where", "masked_fill", "index_fill", "index_copy", "masked_scatter", "tril", "triu")
@rule_for("stack", "repeat", "flip", "roll", "rot90", "im2col", "constant_pad_nd")
@rule_for("topk", "sort", "max", "min", "amax", "amin", "maximum", "minimum", "median")
@rule_for("slice_scatter", "select_scatter", "max_unpool2d", "torchvision::roi_pool")
@rule_for("max_pool3d_with_indices", "adaptive_max_pool3d")
def route(node: Node, recipe: Recipe) -> Step:
    """For an operation in which each output value is a copy of one input value, or a constant."""
    return Derivative(node, recipe)


@rule_for("index_put", "_index_put_impl", "scatter")
def _write_by_index(node: Node, recipe: Recipe) -> Step:
    if node.arguments.get("accumulate") or node.arguments.get("reduce"):
        raise no_rule(node, "It accumulates values, and only plain assignment has a rule.")
    return route(node, recipe)


class Linear(Step):
    """Relevance goes through the transpose of a linear map, as a gradient does."""

    def __init__(self, source: Node, linear: LinearMap) -> None:
        super().__init__([source])
        self._linear = linear

    def backward(self, relevance: Tensor) -> list[Tensor]:
        return [self._linear.transpose(relevance)]

    def jvp(self, shares: list[Tensor]) -> Tensor:
        return self._linear.apply(shares[0])


@rule_for(*(f"upsample_nearest{n}d" for n in "123"))
@rule_for(*(f"_upsample_nearest_exact{n}d" for n in "123"))
@rule_for(*(f"{kind}_pad{n}d" for kind in ("reflection", "replication") for n in "123"))
@rule_for("pixel_shuffle", "pixel_unshuffle", "channel_shuffle")
def _move_within_images(node: Node, recipe: Recipe) -> Step:
    source = node.first
    return Linear(source, Operation(node.bind([source], recipe.copy_of), source.shape, True))


@rule_for(VIEW)
class _View(Step):
    structural = True

    def __init__(self, node: Node, recipe: Recipe) -> None:
        super().__init__(node.inputs)
        self._view, self._base = node.window, node.inputs[0].window

    def backward(self, relevance: Tensor) -> list[Tensor]:
        return [self._base.read(self._view.spread(relevance))]

    def jvp(self, shares: list[Tensor]) -> Tensor:
        return self._view.read(self._base.spread(shares[0]))


@rule_for(WRITE)
class _Write(Step):
    """An assignment to a part of a tensor. The sources are that part and the earlier whole."""

    selective = True

    def __init__(self, node: Node, recipe: Recipe) -> None:
        part, base = node.arguments["part"], node.arguments["base"]
        super().__init__([part, base] if varies(base) else [part])
        self._part, self._whole = part.window, node.window

    def backward(self, relevance: Tensor) -> list[Tensor]:
        memory = self._whole.spread(relevance).contiguous()
        parts = [self._part.read(memory)]
        if len(self.sources) > 1:
            rest = memory.clone()
            self._part.read(rest).zero_()
            parts.append(self._whole.read(rest))
        return parts

    def jvp(self, shares: list[Tensor]) -> Tensor:
        if len(shares) == 1:
            return self._whole.read(self._part.spread(shares[0]))
        memory = self._whole.spread(shares[1]).clone(memory_format=torch.contiguous_format)
        self._part.read(memory).copy_(shares[0])
        return self._whole.read(memory)


@rule_for("cat")
class _Concatenation(Step):
    selective = structural = True

    def __init__(self, node: Node, recipe: Recipe) -> None:
        pieces: Sequence[Node] = [
            piece for piece in node.first if len(piece.shape) == len(node.shape)
        ]
        super().__init__(list(filter(varies, pieces)))
        self._axis = node.arguments.get("dim", 0) % len(node.shape)
        self._shapes = [piece.shape for piece in pieces]
        self._varies = [varies(piece) for piece in pieces]

    def backward(self, relevance: Tensor) -> list[Tensor]:
        pieces = relevance.split([shape[self._axis] for shape in self._shapes], self._axis + 1)
        return [piece for piece, is_source in zip(pieces, self._varies, strict=True) if is_source]

    def jvp(self, shares: list[Tensor]) -> Tensor:
        count, waiting = len(shares[0]), iter(shares)
        pieces = [
            next(waiting) if is_source else shares[0].new_zeros(count, *shape)
            for shape, is_source in zip(self._shapes, self._varies, strict=True)
        ]
        if self._axis == 0:
            return torch.cat(pieces, 1)
        # Joined as one batch, the pieces keep their channels-last layout.
        joined = torch.cat([piece.flatten(0, 1) for piece in pieces], self._axis)
        return joined.unflatten(0, (count, -1))


@rule_for("max_pool2d_with_indices", "adaptive_max_pool2d")
class _MaxPool(Step):
    """The winner takes all."""

    def __init__(self, node: Node, recipe: Recipe) -> None:
        super().__init__(node.inputs)
        assert node.indices is not None
        self._size = node.shape[-2:]
        self._winners = _pixels_by_channel(node.indices.tensor[None]).contiguous()
        node.indices.hold(self._winners.mT.unflatten(-1, self._size)[0])

    def backward(self, relevance: Tensor) -> list[Tensor]:
        height, width = self.source_shapes[0][-2:]
        pooled = _pixels_by_channel(relevance)
        spread = pooled.new_zeros(*pooled.shape[:-2], height * width, pooled.shape[-1])
        spread.scatter_add_(-2, self._winners.expand_as(pooled), pooled)
        return [spread.mT.unflatten(-1, (height, width))]

    def jvp(self, shares: list[Tensor]) -> Tensor:
        winners = self._winners.expand(len(shares[0]), *self._winners.shape[1:])
        return _pixels_by_channel(shares[0]).gather(-2, winners).mT.unflatten(-1, self._size)


def _pixels_by_channel(batch: Tensor) -> Tensor:
    return batch.flatten(-2).mT
