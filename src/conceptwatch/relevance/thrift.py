"""Lets go of recorded values that relevance is unlikely to need, which are most of a record.

These are what lies between a convolution and its activation, and stretched copies. A wrong guess
costs time only: the node computes its values again.
"""

from __future__ import annotations

from collections.abc import Sequence

from .tape import BATCH_NORMS, CONVOLUTIONS, LAYER, Node

_AFFINE = frozenset({LAYER, *BATCH_NORMS, "mul", "add"})
_ACTIVATIONS = frozenset({"relu", "leaky_relu", "hardtanh", "hardswish", "silu", "gelu"})
_FIRST = CONVOLUTIONS | {"upsample_nearest2d"}


class Thrift:
    def __init__(self) -> None:
        self._spare: set[int] = set()

    def add(self, node: Node) -> None:
        follows_spare = len(node.inputs) == 1 and node.inputs[0].index in self._spare
        is_affine = node.operation in _AFFINE and not node.arguments.get("training")
        if node.operation in _FIRST or (is_affine and follows_spare):
            self._spare.add(node.index)

    def read(self, operation: str, sources: Sequence[Node]) -> None:
        """Called before ``operation`` runs, so that a write in place has nothing to preserve."""
        is_blind = operation == "cat" or (len(sources) == 1 and operation in _AFFINE | _ACTIVATIONS)
        for source in sources:
            if not is_blind:
                self._spare.discard(source.index)
            elif source.index in self._spare:
                source.hold(None)
