"""Undoes a data set's normalisation, so that its images can be looked at."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..batching import on_device
from ..errors import SetupError
from .sample import Sample

#: The channels to show as red, green and blue.
Bands = Sequence[int]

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
    bands: Bands | None = None

    def __call__(self, image: Tensor) -> Tensor:
        """3 × height × width, on the image's device."""
        offset, scale = (
            on_device(each, image.device)[:, None, None] for each in (self.offset, self.scale)
        )
        return offset.addcmul(three_channels(image, self.bands), scale).clamp_(0, 1)

    def invert(self, shades: Tensor) -> Tensor:
        offset, scale = (each[: len(shades), None, None] for each in (self.offset, self.scale))
        values = (shades - offset) / scale
        return (
            values[torch.tensor(self.bands).argsort()]
            if self.bands and len(values) == 3
            else values
        )


def three_channels(image: Tensor, bands: Bands | None = None) -> Tensor:
    """By default the first three, or the first as grey."""
    chosen = bands or ((0, 1, 2) if len(image) >= 3 else (0, 0, 0))
    return torch.stack([image[band] for band in chosen]).detach().float().nan_to_num_(0, 0, 0)


def check_bands(bands: Bands | None, channels: int) -> None:
    is_list = isinstance(bands, list | tuple) and len(bands) == 3
    if bands is not None and not (is_list and all(each in range(channels) for each in bands)):
        raise SetupError(
            f"bands must be three channels, such as (2, 1, 0), and the images have 0 to "
            f"{channels - 1}. It is {bands!r}."
        )


def colours_of(images: Iterable[Tensor], bands: Bands | None = None) -> Colours:
    """A usual scale if the pixels fit it, and else each channel's own range.

    All images get that one scale, so that a dark one stays dark.
    """
    thinned = (each.flatten(1)[:, :: 1 + each[0].numel() // 10_000, None] for each in images)
    pixels = torch.cat([three_channels(each, bands)[..., 0] for each in thinned], 1).cpu()
    low, high = pixels.quantile(pixels.new_tensor([0.001, 0.999]), 1)
    for mean, deviation in map(torch.tensor, _USUAL):
        darkest, lightest = (low * deviation + mean).min(), (high * deviation + mean).max()
        if darkest > -0.02 and 0.2 < lightest < 1.02:
            return Colours(mean, deviation, bands)
    scale = 1 / (high - low).clamp(min=1e-12)
    return Colours(-low * scale, scale, bands)


def sample_colours(sample: Sample, bands: Bands | None = None) -> Colours:
    keys = sample.images[:_IMAGES_READ]
    return sample.ranks.gather(
        lambda: colours_of((sample.store.load([k]).images[0] for k in keys), bands)
    )[0]
