"""Products of two tensors that both depend on the image: gates and attention.

The gate is held constant and the signal takes all relevance. For attention this is the
conservative propagation of Ali et al. (2022): relevance flows through the values only.
"""

from __future__ import annotations

import math

from ...tracing.tape import LAYER, MATRIX_PRODUCTS, VIEW, Node, varies
from ..recipe import Recipe
from .elementwise import SQUASHING, Scaled
from .maps import MatrixProduct
from .mixing import mix
from .registry import no_rule, rule_for
from .step import Step
from .weighted import WeightedLayer, factors, weighted_step

_COPIES = frozenset({LAYER, VIEW, "clone", "_to_copy"})
_ARITHMETIC = frozenset({"add", "sub", "rsub", "mul", "div", "neg"})
_GATES = SQUASHING | {"hardsigmoid", "rsqrt", "reciprocal"}
_SOFT_SWITCHES = frozenset({"tanh", "erf"})
_RESIZING = frozenset({"upsample_bilinear2d", "upsample_nearest2d", "_upsample_nearest_exact2d"})


def origin(node: Node, through: frozenset[str]) -> Node:
    """The node that made the values of ``node``, looking through the operations named."""
    while node.operation in through and len(node.inputs) == 1:
        node = node.inputs[0]
    return node


def attends_to_constants(node: Node) -> bool:
    """Whether it is attention with learned values, which then keep the relevance as a bias does."""
    if node.operation not in MATRIX_PRODUCTS or len(node.inputs) != 1:
        return False
    weights = origin(node.inputs[0], _COPIES)
    if weights.operation not in SQUASHING or not weights.inputs:
        return False
    similarities = origin(weights.inputs[0], _COPIES | _ARITHMETIC)
    return similarities.operation in MATRIX_PRODUCTS and all(map(varies, factors(similarities)))


def is_probability(node: Node) -> bool:
    """Whether ``node`` holds the output of a sigmoid or softmax, and not logits."""
    return origin(node, _COPIES | _RESIZING | {"clamp"}).operation in SQUASHING


def _gate_likeness(node: Node) -> tuple[int, int]:
    made_by = origin(node, _COPIES | _ARITHMETIC | _RESIZING).operation
    layout = zip(node.shape, node.window.strides, strict=True)
    distinct_values = math.prod(size for size, stride in layout if stride)
    return 2 * (made_by in _GATES) + (made_by in _SOFT_SWITCHES), -distinct_values


@rule_for("mul")
def _product(node: Node, recipe: Recipe) -> Step:
    if len(node.inputs) == 1:
        return Scaled(node, node.inputs)
    first, second = map(_gate_likeness, node.inputs)
    if first == second and not first[0]:
        return Scaled(node, node.inputs, lambda: [0.5, 0.5])
    return Scaled(node, [node.inputs[first > second]])


@rule_for("div")
def _quotient(node: Node, recipe: Recipe) -> Step:
    return Scaled(node, node.inputs[:1])


@rule_for("mm", "bmm")
def _attention(node: Node, recipe: Recipe) -> Step:
    left, right = factors(node)
    for weights, values in ((left, right), (right, left)):
        if is_probability(weights) and varies(values):
            return mix(node, values, MatrixProduct(weights.tensor, weights is left), recipe.rule)
    # Queries that turn into masks: the smaller factor acts as a layer's weights.
    weights, values = sorted((left, right), key=lambda factor: math.prod(factor.shape))
    if left.shape[-2] == right.shape[-1] or not varies(values):
        raise no_rule(node, "Both factors depend on the image, and neither comes from a softmax.")
    return weighted_step(
        WeightedLayer(values, MatrixProduct(weights.tensor, weights is left), None), recipe
    )
