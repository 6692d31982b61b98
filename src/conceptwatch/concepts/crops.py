"""Makes images and heatmaps small on their device, so that little has to leave it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import (
    adaptive_avg_pool2d,
    adaptive_max_pool2d,
    avg_pool2d,
    grid_sample,
    interpolate,
)

Key = TypeVar("Key")

TILE_SIDE, CROP_SIDE = 320, 160
# A crop is at least this share of the image's shorter side, so that it can be recognised.
_SMALLEST_CROP = 0.2
# Two concepts show the same thing if their heatmaps correlate by this much.
_ALIKE = 0.95


def tile_size(planes: Tensor) -> list[int]:
    scale = TILE_SIDE / max(planes.shape[-2:])
    return [max(1, round(length * scale)) for length in planes.shape[-2:]]


def shrunk(planes: Tensor) -> Tensor:
    """… × height × width, at most as large as a tile. A mask keeps its thin parts."""
    if max(planes.shape[-2:]) <= TILE_SIDE:
        return planes.clone()
    stack, size = planes.reshape(-1, 1, *planes.shape[-2:]).float(), tile_size(planes)
    if planes.dtype == torch.bool:
        return adaptive_max_pool2d(stack, size).view(*planes.shape[:-2], *size) > 0
    small = interpolate(stack, size, mode="bilinear", antialias=True)
    return small.view(*planes.shape[:-2], *size)


def crop(shades: Tensor, heatmap: Tensor) -> Tensor:
    """The square around a heatmap's strongest part, dimmed where that is weak, as bytes.

    ``shades`` is 3 × height × width in [0, 1]. It does not wait for the device.
    """
    (height, width), side = heatmap.shape, min(heatmap.shape)
    cells = round(48 * height / side), round(48 * width / side)
    heat = adaptive_avg_pool2d(heatmap[None].float().nan_to_num(0, 0, 0).clamp(min=0), cells)
    heat = avg_pool2d(avg_pool2d(heat, 3, 1, 1), 3, 1, 1)
    heat = heat / heat.max().clamp(min=torch.finfo(heat.dtype).tiny)
    share = (1.5 * (heat > 0.1).sum().sqrt() / 48).clamp(_SMALLEST_CROP, 1)
    peak, lines = heat.argmax(), []
    # A large crop is sampled more finely and then averaged.
    points = CROP_SIDE * (2 if side > 2 * CROP_SIDE else 1)
    steps = (2 * torch.arange(points, device=heat.device) + 1) / points - 1
    for cell, count, length in zip(
        (peak // cells[1], peak % cells[1]), cells, (height, width), strict=True
    ):
        reach = share * side / length
        lines.append(((2 * cell + 1) / count - 1).clamp(reach - 1, 1 - reach) + reach * steps)
    grid = torch.stack(torch.meshgrid(lines[1], lines[0], indexing="xy"), 2)[None]
    pixels, weight = (
        grid_sample(each[None].float(), grid, padding_mode="border", align_corners=False)
        for each in (shades, heat)
    )
    dimmed = pixels * (0.45 + 0.55 * (weight / 0.1).clamp(max=1))
    return avg_pool2d(dimmed, points // CROP_SIDE)[0].mul_(255).round_().byte()


def look_alikes(heatmaps: Mapping[Key, Tensor]) -> dict[Key, Key]:
    """For each key whose heatmap is nearly that of an earlier one: the first such."""
    keys, found = list(heatmaps), dict[Key, Key]()
    if len(keys) > 1:
        alike = torch.corrcoef(torch.stack([*heatmaps.values()]).flatten(1).double()) >= _ALIKE
        for place, key in enumerate(keys):
            firsts = (keys[n] for n in range(place) if alike[place, n] and keys[n] not in found)
            if (first := next(firsts, None)) is not None:
                found[key] = first
    return found
