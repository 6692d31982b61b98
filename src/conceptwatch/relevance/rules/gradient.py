"""The gradient rule. The commonest operations take a shortcut that keeps none of their inputs."""

from __future__ import annotations

from ...tracing.tape import CONVOLUTIONS, Node
from ..recipe import Recipe
from .derivative import Derivative
from .elementwise import Scaled
from .mixing import batch_norm_terms
from .registry import RULES
from .routing import Linear, move_within_images
from .step import Step
from .weighted import read_layer

_ONLY_MOVING = frozenset(
    {"upsample_nearest2d", "max_pool2d_with_indices", "index", "topk", "sort", "max"}
)


def gradient_step(node: Node, recipe: Recipe) -> Step:
    if node.operation in CONVOLUTIONS and (layer := read_layer(node)):
        linear = layer.map
        weight = recipe.prepared("laid out", linear.weight, None, lambda: linear.scaled(None))
        return Linear(layer.source, linear.with_weight(weight))
    if node.inputs == (node.first,) and (terms := batch_norm_terms(node)):
        scale = terms[0].view(-1, *[1] * (len(node.shape) - 2))
        return Scaled(node, node.inputs, lambda: [scale])
    if node.operation == "add" and node.arguments.get("alpha", 1) == 1 and len(node.inputs) == 2:
        return Scaled(node, node.inputs)
    if node.operation == "upsample_bilinear2d":
        return move_within_images(node, recipe)
    if node.operation == "relu":
        is_active = node.tensor > 0
        return Scaled(node, node.inputs, lambda: [is_active])
    if node.operation in _ONLY_MOVING:
        return RULES[node.operation](node, recipe)
    return Derivative(node, recipe)
