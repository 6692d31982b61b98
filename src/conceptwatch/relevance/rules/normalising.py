"""Layer, group and instance norms, whose statistics come from the image itself."""

from __future__ import annotations

import math

from torch import Tensor

from ...tracing.tape import Node, value_of, varies
from ..recipe import Recipe
from .elementwise import pass_through
from .maps import Centring
from .proportional import Proportional, Split, Term, split
from .registry import rule_for
from .step import Step


@rule_for("native_layer_norm", "native_group_norm")
def normalise(node: Node, recipe: Recipe) -> Step:
    """Under ε it is a linear layer, with its deviation held constant. Otherwise nothing changes.

    The mean and the bias shift each value. Without that shift, ε would divide by other values than
    those that earned the relevance, and its ranking would be no better than a random one.
    """
    source, given = node.first, node.arguments
    # A weight that varies, as in an adaptive norm, would make it a product.
    is_affine = node.inputs == (source,) and varies(source) and all(node.shape)
    if recipe.rule.name != "epsilon" or node.raw or not is_affine:
        return pass_through(node, recipe)
    per_channel = [-1, *[1] * (len(node.shape) - 2)]
    if node.operation == "native_layer_norm":
        shape = list(given["normalized_shape"])
        groups = math.prod(node.shape[: -len(shape)])
    elif node.operation == "native_group_norm":
        shape, groups = per_channel, node.shape[0] * given["group"]
    elif node.shape[0] == 1:  # An instance norm arrives as a batch norm of one image.
        shape, groups = per_channel, node.shape[1]
    else:
        return pass_through(node, recipe)
    weight, bias = (value_of(given[name]) for name in ("weight", "bias"))
    weight, bias = (t if t is None else recipe.copy_of(t).view(shape) for t in (weight, bias))
    values, stabiliser = source.tensor, given["eps" if "eps" in given else "epsilon"]

    def splits() -> list[Split]:
        grouped: Tensor = values.reshape(groups, -1)
        scale = (grouped.var(1, correction=0, keepdim=True) + stabiliser).rsqrt()
        scale = scale.expand_as(grouped).reshape(values.shape)
        linear = Centring(groups, scale if weight is None else scale * weight)
        return [split([Term(values, linear)], bias, recipe.rule.epsilon)]

    return Proportional([source], splits)
