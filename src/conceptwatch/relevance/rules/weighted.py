"""Convolutions and linear layers: the rules of appendix A.1."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ...tracing.tape import DEFORMABLE, MATRIX_PRODUCTS, WEIGHTED, Node, value_of, varies
from ..recipe import Recipe
from .maps import Convolution, DeformableConvolution, MatrixProduct, WeightedMap, channels_last
from .parts import parts_of
from .proportional import Proportional, Split, Term, by_sign, positive_split, split, total
from .step import Step


@dataclass(frozen=True)
class WeightedLayer:
    """``scale · map(source) + bias``, where ``scale`` has one entry for each output channel."""

    source: Node
    map: WeightedMap
    bias: Tensor | None
    scale: Tensor | None = None


def factors(node: Node) -> tuple[Node, Node]:
    """The two matrices of a matrix product."""
    matrices = [value for value in node.arguments.values() if isinstance(value, Node)]
    return matrices[-2], matrices[-1]


def read_layer(node: Node) -> WeightedLayer | None:
    """The layer that ``node`` is, unless it has no weights or they depend on the image."""
    if node.operation == DEFORMABLE:
        return _deformable(node)
    if node.operation not in WEIGHTED or len(node.inputs) != 1:
        return None
    source, given = node.inputs[0], node.arguments
    if node.operation in MATRIX_PRODUCTS:
        left, right = factors(node)
        if varies(left) == varies(right):
            return None
        weight = (left if varies(right) else right).tensor
        if weight.ndim == 3 and weight.stride(0) == 0:
            weight = weight[0]
        if "alpha" in given:
            weight = weight * given["alpha"]
        has_bias = node.operation in ("addmm", "baddbmm") and given.get("beta") != 0
        bias = given["self"].tensor * given.get("beta", 1) if has_bias else None
        return WeightedLayer(source, MatrixProduct(weight, from_left=varies(right)), bias)
    if source is not given["input"]:
        return None
    size = source.shape[2:]

    def per_axis(name: str) -> list[int]:
        return list(given[name]) * (len(size) // len(given[name]))

    convolution = Convolution(
        given["weight"].tensor,
        per_axis("stride"),
        per_axis("padding"),
        per_axis("dilation"),
        given["transposed"],
        per_axis("output_padding"),
        given["groups"],
        size,
    )
    bias = value_of(given["bias"])
    return WeightedLayer(
        source, convolution, None if bias is None else convolution.per_channel(bias).clone()
    )


def _deformable(node: Node) -> WeightedLayer | None:
    source, weight, bias = (node.arguments[name] for name in ("input", "weight", "bias"))
    if not varies(source) or varies(weight):
        return None
    run, blank = node.bind([source, weight, bias], Tensor.clone), torch.zeros_like(bias.tensor)
    linear = DeformableConvolution(weight.tensor, lambda *given: run(*given, blank), source.shape)
    return WeightedLayer(source, linear, linear.per_channel(bias.tensor).clone())


def weighted_step(layer: WeightedLayer, recipe: Recipe) -> Step:
    """The step for ``layer``. Weights are copied now, so that later training cannot alter it."""
    rule, parts = recipe.rule, parts_of(layer.source, layer.map)
    for part in parts:
        # The record takes this layout too, so that it and all steps share one copy.
        part.source.hold(channels_last(part.source.tensor[None])[0])

    def term(place: int, purpose: str, modify: Callable[[Tensor], Tensor]) -> Term:
        part = parts[place]
        kernel = recipe.prepared(
            (purpose, isinstance(part.map, Convolution) and part.map.transposed, part.doubled),
            part.map.weight,
            layer.scale,
            lambda: part.kernel(modify(part.map.scaled(layer.scale))),
        )
        return Term(
            part.source.tensor, part.with_kernel(kernel), place, not part.source.non_negative
        )

    def terms(purpose: str, modify: Callable[[Tensor], Tensor]) -> list[Term]:
        return [term(place, purpose, modify) for place in range(len(parts))]

    if layer.source.raw:
        splits = partial(flat, term(0, "ones", torch.ones_like))
    elif rule.name == "zplus":
        negative = [
            term(place, "negative", lambda weight: weight.clamp_(max=0))
            for place, part in enumerate(parts)
            if not part.source.non_negative
        ]
        splits = partial(z_plus, terms("positive", Tensor.relu_), negative, layer.bias)
    elif rule.name == "gamma":
        raised = terms("raised", lambda weight: weight + rule.gamma * weight.clamp(min=0))
        lowered = terms("lowered", lambda weight: weight + rule.gamma * weight.clamp(max=0))
        splits = partial(gamma, raised, lowered, layer.bias, rule.gamma, rule.epsilon)
    else:
        splits = partial(epsilon, terms("plain", lambda weight: weight), layer.bias, rule.epsilon)
    return Proportional([part.source for part in parts], splits)


def epsilon(plain: Sequence[Term], bias: Tensor | None, small: float) -> list[Split]:
    """Equation A.1."""
    return [split(plain, bias, small)]


def gamma(
    raised: Sequence[Term],
    lowered: Sequence[Term],
    bias: Tensor | None,
    strength: float,
    small: float,
) -> list[Split]:
    """Equation A.3. ``raised`` has the weights w + γw⁺, ``lowered`` w + γw⁻."""
    upward, downward = [], []
    for high, low in zip(raised, lowered, strict=True):
        above = high.values.clamp(min=0) if high.is_signed else high.values
        upward.append(replace(high, values=above))
        downward.append(replace(low, values=above))
        if high.is_signed:
            below = high.values.clamp(max=0)
            upward.append(replace(low, values=below))
            downward.append(replace(high, values=below))
    up = total(upward, None if bias is None else bias + strength * bias.clamp(min=0))
    down = total(downward, None if bias is None else bias + strength * bias.clamp(max=0))
    return by_sign(upward, up, downward, down, small)


def z_plus(positive: Sequence[Term], negative: Sequence[Term], bias: Tensor | None) -> list[Split]:
    """Equation A.4. A positive bias counts as a contribution and keeps its share.

    ``positive`` has the weights w⁺ for each source, and ``negative`` w⁻ for the signed ones.
    """
    terms = [replace(t, values=t.values.clamp(min=0)) if t.is_signed else t for t in positive]
    terms += [replace(term, values=term.values.clamp(max=0)) for term in negative]
    return [positive_split(terms, None if bias is None else bias.clamp(min=0))]


def flat(ones: Term) -> list[Split]:
    """Equation A.5, for the first layer."""
    even = positive_split([replace(ones, values=torch.ones_like(ones.values))])
    if isinstance(ones.map, Convolution):
        # All output channels have as many inputs, and this is often the largest layer.
        return [replace(even, divisor=even.divisor[:, :, :1].clone())]
    return [even]
