"""Where a tensor lies in its memory. Every reshape, slice and transpose is such a window."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Window:
    """Sizes, strides and offset into a block of ``span`` elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    span: int

    @classmethod
    def of(cls, tensor: Tensor) -> Window:
        # The stride of an axis of length one is arbitrary and must not tell windows apart.
        layout = zip(tensor.shape, tensor.stride(), strict=True)
        return cls(
            tuple(tensor.shape),
            tuple(stride if size > 1 else 1 for size, stride in layout),
            int(tensor.storage_offset()),
            tensor.untyped_storage().nbytes() // tensor.element_size(),
        )

    @property
    def covers_memory(self) -> bool:
        """Whether it shows each element of the block exactly once."""
        return math.prod(self.shape) == self.span and not self._overlaps()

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
        memory = batch.new_zeros(len(batch), self.span)
        if self._overlaps():
            places = self.on(torch.arange(self.span, device=batch.device))
            return memory.index_add_(1, places.flatten(), batch.flatten(1))
        self.read(memory).copy_(batch)
        return memory

    def _overlaps(self) -> bool:
        reach = 0
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1:
                if stride <= reach:
                    return True
                reach += stride * (size - 1)
        return False
