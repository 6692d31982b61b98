"""Whose turn it is, when not every class can be explained or drawn."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping


class Rota:
    """``last`` has, for each label, the number of its last turn."""

    def __init__(self, last: Mapping[int, int]) -> None:
        self.last = dict(last)

    def order(self, labels: Iterable[int], urgent: Collection[int]) -> list[int]:
        """The ``urgent`` labels first, then those that have waited longest."""
        return sorted(labels, key=lambda k: (k not in urgent, self.last.get(k, 0), k))

    def served(self, labels: Iterable[int]) -> None:
        self.last |= dict.fromkeys(labels, max(self.last.values(), default=0) + 1)
