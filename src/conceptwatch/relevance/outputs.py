"""What a model does after its last weighted layers."""

from __future__ import annotations

from torch import Tensor

from .rules.elementwise import SQUASHING
from .rules.products import is_probability
from .tape import WEIGHTED, Node, ancestry


def after_last_weights(output: Node) -> set[Node]:
    """The post-processing: what lies between the last weighted layers and ``output``."""
    path = ancestry(output)
    inside: set[Node] = set()
    for node in reversed(path):
        if node.operation in WEIGHTED or node in inside:
            inside.update((node, *node.inputs))
    return set(path) - inside


def in_unit_range(scores: Tensor) -> bool:
    return bool(scores.numel() and (scores.min() >= 0) & (scores.max() <= 1 + 1e-5))


def gives_probabilities(output: Node) -> bool:
    """Whether the class scores are probabilities, also ones averaged over several passes."""
    if is_probability(output):
        return True
    scores = output.tensor
    if not in_unit_range(scores):
        return False
    # An untrained model's logits can lie in that range too.
    is_squashed = any(node.operation in SQUASHING | {"exp"} for node in after_last_weights(output))
    return is_squashed or (len(scores) > 1 and bool((scores.sum(0) - 1).abs().max() < 1e-3))
