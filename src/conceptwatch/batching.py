"""Batches that shrink when the device runs out of memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


class BatchSize:
    """``size`` is halved whenever a batch does not fit, and then stays so."""

    def __init__(self, size: int, also: tuple[type[Exception], ...] = ()) -> None:
        """``also`` has further errors that a smaller batch may cure."""
        self.size = size
        self._errors: tuple[type[Exception], ...] = (torch.OutOfMemoryError, *also)

    def map(self, work: Callable[[slice], Result], count: int) -> Iterator[Result]:
        """``work`` on slices that cover ``count`` items. A call that fails must change nothing."""
        start = 0
        while start < count:
            stop = min(start + self.size, count)
            try:
                yield work(slice(start, stop))
                start = stop
            except self._errors:
                if stop - start == 1:
                    raise
                self.size = (stop - start) // 2


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies on the CPU, of any types and shapes, with one wait for the device."""
    if not tensors:
        return []
    # The widest types come first, so that each starts at a multiple of its size.
    order = sorted(range(len(tensors)), key=lambda place: -tensors[place].element_size())
    raw = [_bytes(tensors[place]) for place in order]
    parts = dict(zip(order, torch.cat(raw).cpu().split(list(map(len, raw))), strict=True))
    return [parts[place].view(each.dtype).view(each.shape) for place, each in enumerate(tensors)]


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().as_subclass(Tensor).reshape(-1).contiguous()
    # With under two values, a contiguous tensor can still have any stride.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)
