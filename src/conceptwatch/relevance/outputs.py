"""What a model does after its last weighted layers."""

from __future__ import annotations

from torch import Tensor

from ..tracing.tape import WEIGHTED, Node, ancestry, varies
from .rules.elementwise import SQUASHING
from .rules.products import is_probability

_BOUNDING = SQUASHING | {"exp", "hardsigmoid", "tanh", "erf", "clamp", "clamp_max", "hardtanh"}


def after_last_weights(*outputs: Node) -> set[Node]:
    """The post-processing: what lies between the last weighted layers and the outputs."""
    path = ancestry(*outputs)
    inside: set[Node] = set()
    for node in reversed(path):
        if node.operation in WEIGHTED or node in inside:
            inside.update((node, *node.inputs))
    return set(path) - inside


def in_unit_range(scores: Tensor) -> bool:
    return bool(scores.numel() and (scores.min() >= 0) & (scores.max() <= 1 + 1e-5))


def sums_to_one(scores: Tensor) -> bool:
    return len(scores) > 1 and bool((scores.sum(0) - 1).abs().max() < 1e-3)


def gives_probabilities(output: Node, stated: bool | None = None) -> bool:
    """Whether the class scores are probabilities, also ones averaged over passes or queries."""
    if stated is not None:
        return stated
    if is_probability(output) or _mixes_probabilities(output):
        return True
    if not in_unit_range(output.tensor):
        return False
    # An untrained model's logits can lie in that range too. Outside PyTorch, it is all we know.
    is_bounded = any(node.operation in _BOUNDING for node in after_last_weights(output))
    return is_bounded or not varies(output) or sums_to_one(output.tensor)


def _mixes_probabilities(output: Node) -> bool:
    """Whether the last product is of two probabilities, as of queries' classes and their masks."""
    products = [node for node in ancestry(output) if node.operation in WEIGHTED][-1:]
    return any(
        len(product.inputs) == 2
        and all(
            any(node.operation in SQUASHING for node in after_last_weights(factor))
            for factor in product.inputs
        )
        and bool(output.tensor.min() >= 0)
        for product in products
    )
