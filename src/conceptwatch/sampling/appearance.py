"""What an image looks like at a glance: its thumbnail, and where its padding ends."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from ..tasks.rle import Bounds

_CELLS = 8
# Less than this is an object on a plain ground, and not a picture in its padding.
_SMALLEST_PICTURE = 0.2


def thumbnail(image: Tensor, bounds: Bounds) -> np.ndarray:
    """cells × channels, of the part within ``bounds``."""
    left, top, right, bottom = bounds
    small = adaptive_avg_pool2d(image[:3, top:bottom, left:right].float(), _CELLS)
    return small.flatten(1).T.cpu().numpy()


def unpadded_bounds(image: Tensor) -> Bounds:
    """All but the bands of one colour that a letterbox or a collate function put at the sides."""
    height, width = image.shape[1:]
    sides = torch.stack([each.eq(each[:, :1]).all() for each in _borders(image)]).tolist()
    if not any(sides):
        return 0, 0, width, height
    colour = _borders(image)[sides.index(True)][:, :1, None]
    differs = (image != colour).any(0)
    rows, columns = (differs.sum(axis).cpu().numpy() for axis in (1, 0))
    if not rows.any():
        return 0, 0, width, height
    (top, bottom), (left, right) = (np.flatnonzero(n)[[0, -1]] + (0, 1) for n in (rows, columns))
    if (
        (bottom - top) * (right - left) >= _SMALLEST_PICTURE * height * width
        and _is_band(rows, top, bottom, right - left)
        and _is_band(columns, left, right, bottom - top)
    ):
        return int(left), int(top), int(right), int(bottom)
    return 0, 0, width, height


def _borders(image: Tensor) -> list[Tensor]:
    return [image[:, -1], image[:, :, -1], image[:, 0], image[:, :, 0]]


def _is_band(differing: np.ndarray, start: int, stop: int, length: int) -> bool:
    """Padding lies at one end or evenly at both, and meets the picture in a straight line."""
    before, after = start, len(differing) - stop
    edges = [line for line, room in ((start, before), (stop - 1, after)) if room]
    is_placed = not before or not after or abs(before - after) <= 1
    return is_placed and all(2 * differing[line] > length for line in edges)
