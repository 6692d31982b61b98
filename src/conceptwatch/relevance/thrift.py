"""Lets go of recorded values that relevance is unlikely to need, which are most of a record.

These are what lies between a convolution or a sum and its activation, and joined or stretched
copies. A wrong guess costs time only: the node computes its values again.
"""

from __future__ import annotations

from collections.abc import Sequence

from .tape import BATCH_NORMS, CONVOLUTIONS, LAYER, Node

_AFFINE = frozenset({LAYER, *BATCH_NORMS, "mul", "add"})
_ACTIVATIONS = frozenset({"relu", "leaky_relu", "hardtanh", "hardswish", "silu", "gelu"})
_COPIES = frozenset({"cat", "upsample_nearest2d"})


class Thrift:
    def __init__(self) -> None:
        self._spare: set[int] = set()
        self._copies: set[int] = set()

    def add(self, node: Node) -> None:
        follows_spare = len(node.inputs) == 1 and node.inputs[0].index in self._spare
        is_affine = node.operation in _AFFINE and not node.arguments.get("training")
        is_sum = node.operation == "add" and len(node.inputs) == 2
        if node.operation in CONVOLUTIONS or is_sum or (is_affine and follows_spare):
            self._spare.add(node.index)
        elif node.operation in _COPIES:
            self._copies.add(node.index)

    def read(self, operation: str, sources: Sequence[Node]) -> None:
        """Called before ``operation`` runs, so that a write in place has nothing to preserve."""
        ignores_spare = len(sources) == 1 and operation in _AFFINE | _ACTIVATIONS
        ignores_copies = operation == "cat" or operation in CONVOLUTIONS
        for source in sources:
            for unneeded, ignores in ((self._spare, ignores_spare), (self._copies, ignores_copies)):
                if not ignores:
                    unneeded.discard(source.index)
                elif source.index in unneeded:
                    source.hold(None)
