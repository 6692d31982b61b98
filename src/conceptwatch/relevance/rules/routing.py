"""Operations that only move or select values: relevance goes back where each value came from."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ...tracing.tape import VIEW, WRITE, Node, map_nested, varies
from ..recipe import Recipe
from .derivative import Derivative
from .maps import LinearMap, Operation
from .registry import no_rule, rule_for
from .step import Step


@rule_for("_unsafe_index", "index_select", "masked_select", "take")
@rule_for("where", "masked_fill", "index_fill", "index_copy", "masked_scatter", "tril", "triu")
@rule_for("stack", "repeat", "flip", "roll", "rot90", "im2col", "constant_pad_nd")
@rule_for("amax", "amin", "maximum", "minimum", "median")
@rule_for("slice_scatter", "select_scatter", "max_unpool2d", "torchvision::roi_pool")
@rule_for("max_pool3d_with_indices", "adaptive_max_pool3d")
def route(node: Node, recipe: Recipe) -> Step:
    """For an operation in which each output value is a copy of one input value, or a constant."""
    return Derivative(node, recipe)


@rule_for("index")
class _Index(Step):
    def __init__(self, node: Node, recipe: Recipe) -> None:
        super().__init__([node.first])
        self._indices = map_nested(
            node.arguments["indices"], Node, lambda each: recipe.copy_of(each.tensor)
        )

    def backward(self, relevance: Tensor) -> list[Tensor]:
        spread = relevance.new_zeros(len(relevance), *self.source_shapes[0])
        rows_last = spread.movedim(0, -1)
        torch.ops.aten.index_put_.default(rows_last, self._indices, relevance.movedim(0, -1), True)
        return [spread]

    def jvp(self, shares: list[Tensor]) -> Tensor:
        return torch.ops.aten.index.Tensor(shares[0].movedim(0, -1), self._indices).movedim(-1, 0)


class _Gather(Step):
    """``chosen`` has the places along one axis, and as many axes as the source."""

    def __init__(self, source: Node, axis: int, chosen: Tensor, shape: Sequence[int]) -> None:
        super().__init__([source])
        self._axis, self._chosen, self._shape = axis + 1, chosen, shape

    def backward(self, relevance: Tensor) -> list[Tensor]:
        chosen = self._chosen.expand(len(relevance), *self._chosen.shape)
        spread = relevance.new_zeros(len(relevance), *self.source_shapes[0])
        return [spread.scatter_add_(self._axis, chosen, relevance.reshape(chosen.shape))]

    def jvp(self, shares: list[Tensor]) -> Tensor:
        chosen = self._chosen.expand(len(shares[0]), *self._chosen.shape)
        return shares[0].gather(self._axis, chosen).view(len(chosen), *self._shape)


@rule_for("topk", "sort", "max", "min", "gather")
def _choice(node: Node, recipe: Recipe) -> Step:
    indices, source = node.arguments.get("index", node.indices), node.first
    if indices is None or not source.shape or node.inputs != (source,):
        return route(node, recipe)
    axis, chosen = node.arguments.get("dim", -1) % len(source.shape), indices.tensor.clone()
    dropped = len(node.shape) < len(source.shape)
    return _Gather(source, axis, chosen.unsqueeze(axis) if dropped else chosen, node.shape)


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
def move_within_images(node: Node, recipe: Recipe) -> Step:
    source = node.first
    return Linear(source, Operation(node.bind([source], recipe.copy_of), source.shape, True))


@rule_for(VIEW)
class View(Step):
    """``window`` lies in the memory of ``base``."""

    structural = True

    def __init__(self, node: Node, recipe: Recipe) -> None:
        super().__init__(node.inputs)
        self.window, self.base = node.window, node.inputs[0].window

    def backward(self, relevance: Tensor) -> list[Tensor]:
        return [self.base.read(self.window.spread(relevance))]

    def jvp(self, shares: list[Tensor]) -> Tensor:
        return self.window.read(self.base.spread(shares[0]))


@rule_for(WRITE)
class _Write(Step):
    """Assignments to parts of a tensor. The sources are the earlier whole and those parts."""

    selective = True

    def __init__(self, node: Node, recipe: Recipe) -> None:
        base, self._whole = node.arguments["base"], node.window
        super().__init__([each for each in (base, *node.arguments["parts"]) if varies(each)])
        self._has_base = varies(base)
        self._parts = [(part.window, varies(part)) for part in node.arguments["parts"]]

    def backward(self, relevance: Tensor) -> list[Tensor]:
        memory = self._whole.spread(relevance).clone(memory_format=torch.contiguous_format)
        found = []
        for window, is_source in reversed(self._parts):
            if is_source:
                found.append(window.read(memory).clone())
            window.read(memory).zero_()
        return [self._whole.read(memory)] * self._has_base + found[::-1]

    def jvp(self, shares: list[Tensor]) -> Tensor:
        memory, waiting = shares[0].new_zeros(len(shares[0]), self._whole.span), iter(shares)
        if self._has_base:
            self._whole.add_to(memory, next(waiting))
        for window, is_source in self._parts:
            window.read(memory).copy_(next(waiting) if is_source else 0)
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
