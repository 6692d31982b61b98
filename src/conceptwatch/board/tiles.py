"""Images, outlines and heatmaps as small pictures, and sheets of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, adaptive_max_pool2d, avg_pool2d, interpolate
from zennit.cmap import ColorMap

from .text import printable

TILE_SIDE, CROP_SIDE = 240, 96
_OUTLINE = (0, 255, 170)
# Negative relevance is blue, positive runs from red to yellow.
_HEAT_COLOURS = ColorMap("00:8ff,40:05f,7f:004,80:600,a8:f20,d8:fc0,ff:ffd")
_GAP, _LINE = 6, 20


@dataclass(frozen=True)
class Row:
    """A titled row of pictures, each with its caption."""

    title: str
    tiles: Sequence[tuple[Image.Image, str]]


class Scene:
    """An image (3 × height × width in [0, 1]) and an object's region (height × width) on it.

    Both are made small on the image's device.
    """

    def __init__(self, image: Tensor, region: Tensor) -> None:
        scale = self._scale = TILE_SIDE / max(region.shape)
        self._size = [max(1, round(length * scale)) for length in region.shape]
        self._photo = _to_pil(self._resized(image))
        # The maximum keeps thin objects, which an average would lose.
        inside = _to_pil(adaptive_max_pool2d(region[None].to(image), self._size)[0])
        grown = inside.filter(ImageFilter.MaxFilter(3))
        self._outline = Image.fromarray(np.asarray(grown) - np.asarray(inside))

    def photo(self) -> Image.Image:
        return self._outlined(self._photo.copy())

    def with_boxes(self, picture: Image.Image, corners: Tensor, colour: str) -> Image.Image:
        """``corners`` is boxes × 4, xyxy in the image's pixels."""
        draw = ImageDraw.Draw(picture)
        for box in (corners * self._scale).tolist():
            draw.rectangle([*box[:2], max(box[::2]), max(box[1::2])], outline=colour)
        return picture

    def heatmap(self, relevance: Tensor, power: float = 0.7) -> Image.Image:
        """Over the darkened image, scaled to its own peak. A blank map leaves only the image."""
        heat = self._resized(relevance[None].float().nan_to_num(0, 0, 0))[0]
        heat = heat / heat.abs().max() if heat.any() else heat
        # A power under 1 shows faint but wide relevance, which can hold most of the mass.
        heat = heat.sign() * heat.abs() ** power
        colours = _to_pil(torch.from_numpy(_HEAT_COLOURS((heat.numpy() + 1) / 2)).permute(2, 0, 1))
        backdrop = ImageEnhance.Brightness(self._photo.convert("L").convert("RGB")).enhance(0.7)
        opacity = _to_pil((1.6 * heat.abs()).clamp(max=0.75))
        return self._outlined(Image.composite(colours, backdrop, opacity))

    def _resized(self, planes: Tensor) -> Tensor:
        return interpolate(planes[None], self._size, mode="bilinear", antialias=True)[0].cpu()

    def _outlined(self, picture: Image.Image) -> Image.Image:
        picture.paste(_OUTLINE, mask=self._outline)
        return picture


def crop(image: Tensor, relevance: Tensor) -> Image.Image:
    """The square around a heatmap's strongest part, faded where the heatmap is weak."""
    (height, width), side = relevance.shape, min(relevance.shape)
    cells = round(48 * height / side), round(48 * width / side)
    heat = adaptive_avg_pool2d(relevance[None].float().nan_to_num(0, 0, 0).clamp(min=0), cells)
    heat = avg_pool2d(avg_pool2d(heat, 3, 1, 1), 3, 1, 1)
    heat = interpolate(heat[None], (height, width), mode="bilinear")[0, 0]
    heat = heat / heat.max().clamp(min=torch.finfo(heat.dtype).tiny)
    length = round(min(max(1.6 * float((heat > 0.25).sum()) ** 0.5, side / 4, 1), side))
    peak = divmod(int(heat.argmax()), width)
    top, left = (
        min(max(at - length // 2, 0), end - length)
        for at, end in zip(peak, (height, width), strict=True)
    )
    window = (..., slice(top, top + length), slice(left, left + length))
    faded = image[window] * (0.35 + 0.65 * (heat[window] / 0.25).clamp(max=1))
    return _to_pil(faded).resize((CROP_SIDE, CROP_SIDE), Image.Resampling.BICUBIC)


def square(pictures: Sequence[Image.Image], side: int) -> Image.Image:
    """Up to four pictures, two by two."""
    page, half = Image.new("RGB", (side, side), "white"), side // 2
    for place, picture in enumerate(pictures[:4]):
        page.paste(
            picture.resize((half - 1, half - 1)), (place % 2 * (half + 1), place // 2 * (half + 1))
        )
    return page


def _to_pil(planes: Tensor) -> Image.Image:
    pixels = planes.clamp(0, 1).mul(255).round().byte().cpu()
    return Image.fromarray((pixels.permute(1, 2, 0) if pixels.ndim == 3 else pixels).numpy())


def sheet(rows: Sequence[Row]) -> Image.Image:
    font = ImageFont.load_default(14)
    tiles = [tile for row in rows for tile in row.tiles]
    step = _GAP + max(max(tile.width, int(font.getlength(caption))) for tile, caption in tiles)
    widths = [max(step * len(row.tiles), int(font.getlength(row.title)) + _GAP) for row in rows]
    heights = [_LINE + _GAP + (row.tiles[0][0].height + _LINE if row.tiles else 0) for row in rows]
    page = Image.new("RGB", (_GAP + max(widths), _GAP + sum(heights)), "white")
    draw, top = ImageDraw.Draw(page), _GAP
    for row, height in zip(rows, heights, strict=True):
        draw.text((_GAP, top), printable(row.title), "black", font, stroke_width=0.25)
        for column, (tile, caption) in enumerate(row.tiles):
            left = _GAP + column * step
            page.paste(tile, (left, top + _LINE))
            draw.text((left, top + _LINE + tile.height + 1), printable(caption), "#333", font)
        top += height
    return page
