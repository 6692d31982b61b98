"""Where a tensor lies in its memory. Every reshape, slice and transpose is such a window."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Window(NamedTuple):
    """Sizes, strides and offset into a block of ``span`` elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    span: int

    @classmethod
    def of(cls, tensor: Tensor) -> Window:
        shape, strides = tuple(tensor.shape), tensor.stride()
        if 1 in shape or 0 in shape:
            # The stride of an axis of length one is arbitrary and must not tell windows apart.
            strides = tuple([step if n > 1 else 1 for n, step in zip(shape, strides, strict=True)])
        span = tensor.untyped_storage().nbytes() // tensor.element_size()
        return cls(shape, strides, int(tensor.storage_offset()), span)

    @property
    def covers_memory(self) -> bool:
        """Whether it shows each element of the block exactly once."""
        return math.prod(self.shape) == self.span and not self._overlaps()

    def may_meet(self, other: Window) -> bool:
        """False if one ends before the other starts."""
        return self.span != other.span or (self.offset < other._end and other.offset < self._end)

    @property
    def _end(self) -> int:
        steps = zip(self.shape, self.strides, strict=True)
        return self.offset + 1 + sum((length - 1) * stride for length, stride in steps)

    def on(self, tensor: Tensor) -> Tensor:
        """This window into the memory of ``tensor``."""
        return tensor.as_strided(self.shape, self.strides, self.offset)

    def read(self, memory: Tensor) -> Tensor:
        """(batch, span) → (batch, *shape), as a view."""
        memory = memory.contiguous()
        return memory.as_strided(
            (len(memory), *self.shape),
            (self.span, *self.strides),
            memory.storage_offset() + self.offset,
        )

    def spread(self, batch: Tensor) -> Tensor:
        """The transpose of ``read``: (batch, *shape) → (batch, span), summing repeated elements."""
        if self.covers_memory:
            order = sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])
            return batch.permute(0, *(axis + 1 for axis in order)).reshape(len(batch), self.span)
        return self.add_to(batch.new_zeros(len(batch), self.span), batch)

    def add_to(self, memory: Tensor, batch: Tensor) -> Tensor:
        """``memory += spread(batch)``, at the cost of the window alone."""
        if self._overlaps():
            places = self.on(torch.arange(self.span, device=batch.device))
            return memory.index_add_(1, places.flatten(), batch.flatten(1))
        self.read(memory).add_(batch)
        return memory

    def _overlaps(self) -> bool:
        reach = 0
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1:
                if stride <= reach:
                    return True
                reach += stride * (size - 1)
        return False
