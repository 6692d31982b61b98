"""Undoes a data set's normalisation, so that its images can be looked at."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..batching import on_device
from .sample import Sample

# (mean, deviation) of the usual ways to scale a photograph: none, bytes, ±1 and ImageNet's.
_USUAL = (
    ((0.0,) * 3, (1.0,) * 3),
    ((0.0,) * 3, (1 / 255,) * 3),
    ((0.5,) * 3, (0.5,) * 3),
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
)
_IMAGES_READ = 16


@dataclass(frozen=True, eq=False)
class Colours:
    """For each of three channels: a shade between 0 and 1 is ``offset + scale * value``."""

    offset: Tensor
    scale: Tensor

    def __call__(self, image: Tensor) -> Tensor:
        """3 × height × width, on the image's device."""
        offset, scale = (
            on_device(each, image.device)[:, None, None] for each in (self.offset, self.scale)
        )
        return offset.addcmul(three_channels(image), scale).clamp_(0, 1)

    def invert(self, shades: Tensor) -> Tensor:
        offset, scale = (each[: len(shades), None, None] for each in (self.offset, self.scale))
        return (shades - offset) / scale


def three_channels(image: Tensor) -> Tensor:
    """The first three, or the first as grey."""
    planes = image.detach().float().nan_to_num(0, 0, 0)
    return planes[:3] if len(planes) >= 3 else planes[:1].expand(3, -1, -1)


def colours_of(images: Iterable[Tensor]) -> Colours:
    """A usual scale if the pixels fit it, and else each channel's own range.

    All images get that one scale, so that a dark one stays dark.
    """
    thinned = (each.flatten(1)[:, :: 1 + each[0].numel() // 10_000, None] for each in images)
    pixels = torch.cat([three_channels(each)[..., 0] for each in thinned], 1).cpu()
    low, high = pixels.quantile(torch.tensor([0.001, 0.999]), 1)
    for mean, deviation in map(torch.tensor, _USUAL):
        darkest, lightest = (low * deviation + mean).min(), (high * deviation + mean).max()
        if darkest > -0.02 and 0.2 < lightest < 1.02:
            return Colours(mean, deviation)
    scale = 1 / (high - low).clamp(min=1e-12)
    return Colours(-low * scale, scale)


def sample_colours(sample: Sample) -> Colours:
    keys = sample.images[:_IMAGES_READ]
    return sample.ranks.gather(lambda: colours_of(sample.store.load([k]).images[0] for k in keys))[
        0
    ]
