"""Linear maps that act on a whole batch at once, each with its transpose."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor


def channels_last(batch: Tensor) -> Tensor:
    """The layout in which convolutions run without reordering their data."""
    if batch.ndim != 5:
        return batch
    images = batch.flatten(0, 1).contiguous(memory_format=torch.channels_last)
    return images.unflatten(0, batch.shape[:2])


@dataclass(frozen=True)
class Convolution:
    weight: Tensor
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int
    input_size: Sequence[int]

    def apply(self, batch: Tensor, bias: Tensor | None = None) -> Tensor:
        images = torch.convolution(batch.flatten(0, 1), self.weight, bias, *self._geometry)
        return images.unflatten(0, batch.shape[:2])

    def transpose(self, batch: Tensor) -> Tensor:
        images = batch.flatten(0, 1)
        channels = len(self.weight) if self.transposed else self.weight.shape[1] * self.groups
        unread = images.new_empty(len(images), *self.input_size, channels).movedim(-1, 1)
        spread = torch.ops.aten.convolution_backward(
            images, unread, self.weight, None, *self._geometry, [True, False, False]
        )[0]
        return spread.unflatten(0, batch.shape[:2])

    def with_weight(self, weight: Tensor) -> Convolution:
        return replace(self, weight=weight)

    def scaled(self, scale: Tensor | None) -> Tensor:
        """A fresh copy of the weight, with output channel ``c`` multiplied by ``scale[c]``."""
        layout = torch.channels_last if self.weight.ndim == 4 else torch.contiguous_format
        copy = self.weight.clone(memory_format=layout)
        if scale is None:
            return copy
        if self.transposed:
            per_input = len(self.weight) // self.groups
            scale = scale.view(self.groups, -1).repeat_interleave(per_input, 0)
        return copy.mul_(scale.view(*scale.shape, *[1] * (copy.ndim - scale.ndim)))

    def per_channel(self, vector: Tensor) -> Tensor:
        return vector.view(-1, *[1] * len(self.input_size))

    @property
    def _geometry(self) -> tuple[Any, ...]:
        padding = self.transposed, self.output_padding
        return self.stride, self.padding, self.dilation, *padding, self.groups


@dataclass(frozen=True)
class MatrixProduct:
    """``x @ weight``, or ``weight @ x`` if ``from_left``."""

    weight: Tensor
    from_left: bool = False

    def apply(self, batch: Tensor) -> Tensor:
        return self.weight @ batch if self.from_left else batch @ self.weight

    def transpose(self, batch: Tensor) -> Tensor:
        return self.weight.mT @ batch if self.from_left else batch @ self.weight.mT

    def with_weight(self, weight: Tensor) -> MatrixProduct:
        return replace(self, weight=weight)

    def scaled(self, scale: Tensor | None) -> Tensor:
        return self.weight.clone() if scale is None else self.weight * scale

    def per_channel(self, vector: Tensor) -> Tensor:
        return vector


@dataclass(frozen=True)
class DeformableConvolution:
    """With its offsets and its mask held constant. ``run`` takes the images and the weight."""

    weight: Tensor
    run: Callable[[Tensor, Tensor], Tensor]
    source_shape: Sequence[int]
    from_left = False

    def apply(self, batch: Tensor) -> Tensor:
        return torch.stack([self.run(images, self.weight) for images in batch])

    def transpose(self, batch: Tensor) -> Tensor:
        return Operation(lambda images: self.run(images, self.weight), self.source_shape).transpose(
            batch
        )

    def with_weight(self, weight: Tensor) -> DeformableConvolution:
        return replace(self, weight=weight)

    def scaled(self, scale: Tensor | None) -> Tensor:
        return self.weight.clone() if scale is None else self.weight * scale.view(-1, 1, 1, 1)

    def per_channel(self, vector: Tensor) -> Tensor:
        return vector.view(-1, 1, 1)


WeightedMap = Convolution | MatrixProduct | DeformableConvolution


@dataclass(frozen=True)
class Operation:
    """Any linear operation of one tensor; autograd supplies the transpose.

    If it treats the entries of its first axis alike and apart (``batched``), it runs only once.
    """

    function: Callable[[Tensor], Tensor]
    source_shape: Sequence[int]
    batched: bool = False

    def apply(self, batch: Tensor) -> Tensor:
        if self.batched:
            return self.function(channels_last(batch).flatten(0, 1)).unflatten(0, batch.shape[:2])
        return torch.stack([self.function(row) for row in batch])

    def transpose(self, batch: Tensor) -> Tensor:
        blank = channels_last(batch.new_zeros(len(batch), *self.source_shape))
        with torch.enable_grad():
            blank.requires_grad_()
            return torch.autograd.grad(self.apply(blank), blank, batch)[0]


@dataclass(frozen=True)
class Centring:
    """Each of ``groups`` equal runs of the values less its mean, and then times ``scale``."""

    groups: int
    scale: Tensor

    def apply(self, batch: Tensor) -> Tensor:
        return self._centred(batch).mul_(self.scale)

    def transpose(self, batch: Tensor) -> Tensor:
        return self._centred(batch * self.scale)

    def _centred(self, batch: Tensor) -> Tensor:
        grouped = batch.reshape(len(batch), self.groups, -1)
        return (grouped - grouped.mean(2, keepdim=True)).reshape(batch.shape)


#: Each has ``apply`` and ``transpose``.
LinearMap = WeightedMap | Operation | Centring
