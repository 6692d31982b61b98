"""Images, outlines and heatmaps as small pictures, and sheets of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from PIL import Image, ImageDraw, ImageEnhance, ImageFont
from torch import Tensor
from torch.nn.functional import adaptive_max_pool2d, interpolate, max_pool2d
from zennit.cmap import ColorMap

from ..concepts.crops import TILE_SIDE, tile_size
from .text import printable

_OUTLINE = (0, 255, 170)
# Negative relevance is blue, positive runs from red to yellow.
_HEAT_COLOURS = ColorMap("00:8ff,40:05f,7f:004,80:600,a8:f20,d8:fc0,ff:ffd").palette().tobytes()
_GAP, _LINE = 6, 20


@dataclass(frozen=True)
class Row:
    """A titled row of pictures, each with its caption."""

    title: str
    tiles: Sequence[tuple[Image.Image, str]]


class Scene:
    """An image (3 × height × width in [0, 1]) and an object's region (height × width) on it.

    Both are on the host.
    """

    def __init__(self, image: Tensor, region: Tensor) -> None:
        self._scale, self._size = TILE_SIDE / max(region.shape), tile_size(region)
        self._photo = to_picture(self._resized(image))
        # The maximum keeps thin objects, which an average would lose.
        inside = adaptive_max_pool2d(region[None].float(), self._size)
        self._outline = to_picture((max_pool2d(inside, 3, 1, 1) - inside)[0])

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
        colours = to_picture((heat + 1) / 2)
        colours.putpalette(_HEAT_COLOURS)
        opacity = to_picture((1.6 * heat.abs()).clamp(max=0.75))
        return self._outlined(Image.composite(colours.convert("RGB"), self._backdrop, opacity))

    @cached_property
    def _backdrop(self) -> Image.Image:
        return ImageEnhance.Brightness(self._photo.convert("L")).enhance(0.7).convert("RGB")

    def _resized(self, planes: Tensor) -> Tensor:
        return interpolate(planes[None], self._size, mode="bilinear", antialias=True)[0]

    def _outlined(self, picture: Image.Image) -> Image.Image:
        picture.paste(_OUTLINE, mask=self._outline)
        return picture


def square(pictures: Sequence[Image.Image], side: int) -> Image.Image:
    """Up to four pictures, two by two."""
    page, half = Image.new("RGB", (side, side), "white"), side // 2
    for place, picture in enumerate(pictures[:4]):
        page.paste(
            picture.resize((half - 1, half - 1)), (place % 2 * (half + 1), place // 2 * (half + 1))
        )
    return page


def to_picture(planes: Tensor) -> Image.Image:
    """From bytes, or shades in [0, 1]."""
    pixels = planes if planes.dtype == torch.uint8 else planes.clamp(0, 1).mul(255).round().byte()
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
