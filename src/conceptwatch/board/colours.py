"""Undoes a data set's normalisation, so that its images can be looked at."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from ..sampling import Sample

# (mean, deviation) of the usual ways to scale a photograph: none, bytes, ±1 and ImageNet's.
_USUAL = (
    ((0.0,) * 3, (1.0,) * 3),
    ((0.0,) * 3, (1 / 255,) * 3),
    ((0.5,) * 3, (0.5,) * 3),
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
)
_IMAGES_READ = 16
#: An image → 3 × height × width in [0, 1], on its device.
Colours = Callable[[Tensor], Tensor]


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
            return partial(_rescale, mean, deviation)
    scale = 1 / (high - low).clamp(min=1e-12)
    return partial(_rescale, -low * scale, scale)


def sample_colours(sample: Sample) -> Colours:
    keys = sample.images[:_IMAGES_READ]
    return sample.ranks.gather(lambda: colours_of(sample.load([k]).images[0] for k in keys))[0]


def _rescale(offset: Tensor, scale: Tensor, image: Tensor) -> Tensor:
    offset, scale = (each.to(image.device)[:, None, None] for each in (offset, scale))
    return offset.addcmul(three_channels(image), scale).clamp_(0, 1)
