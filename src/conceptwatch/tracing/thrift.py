"""Lets go of recorded values that relevance is unlikely to need, which are most of a record.

These are what lies between a convolution or a sum and its activation, and joined or stretched
copies. A wrong guess costs time only: the node computes its values again.
"""

from __future__ import annotations

from collections.abc import Sequence

from .tape import BATCH_NORMS, CONVOLUTIONS, LAYER, Node

_AFFINE = frozenset({LAYER, *BATCH_NORMS, "mul", "add"})
_ACTIVATIONS = frozenset({"relu", "leaky_relu", "hardtanh", "hardswish", "silu", "gelu"})
_IGNORE_SUMS = _AFFINE | _ACTIVATIONS
_IGNORE_COPIES = {"cat": CONVOLUTIONS, "upsample_nearest2d": CONVOLUTIONS | {"cat"}}


class Thrift:
    def __init__(self) -> None:
        # For each spare node, the operations whose rules do not look at its values.
        self._ignored_by: dict[int, frozenset[str]] = {}

    def add(self, node: Node) -> None:
        sources = [self._ignored_by.get(source.index) for source in node.inputs]
        is_affine = node.operation in _AFFINE and not node.arguments.get("training")
        is_sum = node.operation in CONVOLUTIONS or (node.operation == "add" and len(sources) == 2)
        if is_sum or (is_affine and sources == [_IGNORE_SUMS]):
            self._ignored_by[node.index] = _IGNORE_SUMS
        elif node.operation in _IGNORE_COPIES:
            self._ignored_by[node.index] = _IGNORE_COPIES[node.operation]

    def read(self, operation: str, sources: Sequence[Node]) -> None:
        """Called before ``operation`` runs, so that a write in place has nothing to preserve."""
        mixes = len(sources) > 1 and operation != "cat"
        for source in sources:
            if operation in self._ignored_by.get(source.index, ()) and not mixes:
                source.hold(None)
            else:
                self._ignored_by.pop(source.index, None)
