"""Convolutions and linear layers: the rules of appendix A.1."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..recipe import Recipe
from ..tape import MATRIX_PRODUCTS, WEIGHTED, Node, value_of, varies
from .maps import Convolution, MatrixProduct, channels_last
from .proportional import Proportional, Split, Term, split, total
from .step import Step, inverse

WeightedMap = Convolution | MatrixProduct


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


def weighted_step(layer: WeightedLayer, recipe: Recipe) -> Step:
    """The step for ``layer``. Weights are copied now, so that later training cannot alter it."""
    # The record takes this layout too, so that it and all steps share one copy.
    rule, values = recipe.rule, channels_last(layer.source.tensor[None])[0]
    layer.source.hold(values)

    def variant(purpose: str, modify: Callable[[Tensor], Tensor]) -> WeightedMap:
        weight = recipe.prepared(
            (purpose, isinstance(layer.map, Convolution) and layer.map.transposed),
            layer.map.weight,
            layer.scale,
            lambda: modify(layer.map.scaled(layer.scale)),
        )
        return layer.map.with_weight(weight)

    if layer.source.raw:
        splits = partial(flat, values, variant("ones", torch.ones_like))
    elif rule.name == "zplus":
        positive = variant("positive", Tensor.relu_)
        signed = _has_negatives(layer.source)
        negative = variant("negative", lambda weight: weight.clamp_(max=0)) if signed else None
        splits = partial(z_plus, values, positive, negative, layer.bias)
    elif rule.name == "gamma":
        raised = variant("raised", lambda weight: weight + rule.gamma * weight.clamp(min=0))
        lowered = variant("lowered", lambda weight: weight + rule.gamma * weight.clamp(max=0))
        splits = partial(gamma, values, raised, lowered, layer.bias, rule.gamma, rule.epsilon)
    else:
        plain = variant("plain", lambda weight: weight)
        splits = partial(epsilon, values, plain, layer.bias, rule.epsilon)
    return Proportional([layer.source], splits)


def epsilon(values: Tensor, plain: WeightedMap, bias: Tensor | None, small: float) -> list[Split]:
    """Equation A.1."""
    return [split([Term(values, plain)], bias, small)]


def gamma(
    values: Tensor,
    raised: WeightedMap,
    lowered: WeightedMap,
    bias: Tensor | None,
    strength: float,
    small: float,
) -> list[Split]:
    """Equation A.3. ``raised`` has the weights w + γw⁺, ``lowered`` w + γw⁻."""
    above, below = values.clamp(min=0), values.clamp(max=0)
    upward, downward = [Term(above, raised)], [Term(above, lowered)]
    if below.any():
        upward.append(Term(below, lowered))
        downward.append(Term(below, raised))
    up = total(upward, None if bias is None else bias + strength * bias.clamp(min=0))
    down = total(downward, None if bias is None else bias + strength * bias.clamp(max=0))
    is_positive = up + down > 0  # their sum is (2 + γ)·z
    return [
        Split(upward, inverse(up, small) * is_positive),
        Split(downward, inverse(down, small) * ~is_positive),
    ]


def z_plus(
    values: Tensor, positive: WeightedMap, negative: WeightedMap | None, bias: Tensor | None
) -> list[Split]:
    """Equation A.4. A positive bias counts as a contribution and keeps its share."""
    terms = (
        [Term(values, positive)]
        if negative is None
        else [Term(values.clamp(min=0), positive), Term(values.clamp(max=0), negative)]
    )
    return [split(terms, None if bias is None else bias.clamp(min=0))]


def flat(values: Tensor, ones: WeightedMap) -> list[Split]:
    """Equation A.5, for the first layer."""
    return [split([Term(torch.ones_like(values), ones)])]


def _has_negatives(node: Node) -> bool:
    return node.operation != "relu" and 0 not in node.shape and bool(node.tensor.amin() < 0)
