"""Batches that shrink when the device runs out of memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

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
