"""Objects side by side: one row of a propagation holds one object of each image."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ..batching import BatchSize, joined, on_device
from ..tasks import Match

Key = TypeVar("Key")


class Rows:
    """Images do not affect each other, so their objects can share a pass.

    Attributes:
        matches: the objects. One can come several times.
        numbers: each one's row.
    """

    def __init__(self, matches: Sequence[Match]) -> None:
        self.matches, self.numbers, seen = matches, [], Counter[int]()
        for match in matches:
            self.numbers.append(seen[match.image])
            seen[match.image] += 1
        self._count = max(seen.values(), default=0)

    def __len__(self) -> int:
        return self._count

    def places(self, rows: slice) -> list[int]:
        """Where the objects of these rows stand in ``matches``."""
        return [place for place, row in enumerate(self.numbers) if rows.start <= row < rows.stop]

    def index(self, device: torch.device) -> tuple[Tensor, ...]:
        """Picks one entry an object from a tensor of rows × images × …."""
        images = [match.image for match in self.matches]
        return on_device([self.numbers, images], device).long().unbind()

    def map(
        self, work: Callable[[Rows, list[int]], dict[Key, Tensor]], batch_size: BatchSize
    ) -> dict[Key, Tensor]:
        """``work(rows, places)`` on a few rows at a time. Its tensors have one entry an object."""

        def run(rows: slice) -> tuple[list[int], dict[Key, Tensor]]:
            places = self.places(rows)
            return places, work(Rows([self.matches[place] for place in places]), places)

        places, parts = zip(*batch_size.map(run, len(self)), strict=True)
        if len(parts) == 1:
            return parts[0]
        order = torch.tensor([place for own in places for place in own]).argsort()
        return {key: rows[on_device(order, rows.device)] for key, rows in joined(parts).items()}
