"""Which recorded values cannot be negative. Looking at them would make the host wait for a GPU."""

from __future__ import annotations

from typing import Any

from .tape import LAYER, VIEW, Node

_RECTIFYING = frozenset(
    {"relu", "sigmoid", "_softmax", "_safe_softmax", "hardsigmoid", "softplus", "exp", "abs"}
)
_LOWER_LIMITS = {"hardtanh": "min_val", "clamp": "min", "clamp_min": "min"}
_LIKE_THEIR_FIRST = frozenset(
    {
        *(VIEW, LAYER, "clone", "_to_copy", "cat", "stack", "index", "flip", "roll"),
        *("max_pool2d_with_indices", "adaptive_max_pool2d", "avg_pool2d", "_adaptive_avg_pool2d"),
        *("upsample_nearest2d", "_upsample_nearest_exact2d", "upsample_bilinear2d"),
        *("reflection_pad2d", "replication_pad2d", "pixel_shuffle", "pixel_unshuffle"),
        *("mean", "sum", "amax", "torchvision::roi_align", "torchvision::roi_pool"),
    }
)


def is_non_negative(node: Node) -> bool:
    """False where it is not known."""
    operation, given = node.operation, node.arguments
    if operation in _LIKE_THEIR_FIRST:
        return _known(node.first)
    if operation in _LOWER_LIMITS:
        return _known(given.get(_LOWER_LIMITS[operation]))
    if operation in ("add", "mul", "div"):
        return _known([given["self"], given["other"], given.get("alpha", 1)])
    if operation == "constant_pad_nd":
        return _known([given["self"], given.get("value", 0)])
    return operation in _RECTIFYING


def _known(argument: Any) -> bool:
    if isinstance(argument, Node):
        return argument.non_negative
    if isinstance(argument, list):
        return all(map(_known, argument))
    return isinstance(argument, int | float) and argument >= 0
