"""What an image looks like at a glance: its thumbnail, and where its padding ends."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from ..batching import to_host
from ..tasks.rle import Bounds

_CELLS = 8
# Less than this is an object on a plain ground, and not a picture in its padding.
_SMALLEST_PICTURE = 0.2


def thumbnails(images: Sequence[Tensor], bounds: Sequence[Bounds]) -> list[np.ndarray]:
    """For each image cells × channels, of the part within its bounds."""
    small = [
        adaptive_avg_pool2d(image[:3, top:bottom, left:right].float(), _CELLS).flatten(1).T
        for image, (left, top, right, bottom) in zip(images, bounds, strict=True)
    ]
    return [each.numpy() for each in to_host(small)]


def unpadded_bounds(images: Sequence[Tensor]) -> list[Bounds]:
    """All but the bands of one colour that a letterbox or a collate function put at the sides."""
    are_plain = [torch.stack([side.eq(side[:, :1]).all() for side in _borders(i)]) for i in images]
    differences = {}
    for place, sides in enumerate(each.tolist() for each in to_host(are_plain)):
        if any(sides):
            colour = _borders(images[place])[sides.index(True)][:, :1, None]
            differs = (images[place] != colour).any(0)
            differences[place] = torch.cat([differs.sum(1), differs.sum(0)])
    found = [(0, 0, image.shape[2], image.shape[1]) for image in images]
    for place, counts in zip(differences, to_host([*differences.values()]), strict=True):
        found[place] = _picture(*np.split(counts.numpy(), [images[place].shape[1]])) or found[place]
    return found


def _picture(rows: np.ndarray, columns: np.ndarray) -> Bounds | None:
    """From how many pixels of each row and column differ from the band's colour."""
    if not rows.any():
        return None
    (top, bottom), (left, right) = (np.flatnonzero(n)[[0, -1]] + (0, 1) for n in (rows, columns))
    if (
        (bottom - top) * (right - left) >= _SMALLEST_PICTURE * len(rows) * len(columns)
        and _is_band(rows, top, bottom, right - left)
        and _is_band(columns, left, right, bottom - top)
    ):
        return int(left), int(top), int(right), int(bottom)
    return None


def _borders(image: Tensor) -> list[Tensor]:
    return [image[:, -1], image[:, :, -1], image[:, 0], image[:, :, 0]]


def _is_band(differing: np.ndarray, start: int, stop: int, length: int) -> bool:
    """Padding lies at one end or evenly at both, and meets the picture in a straight line."""
    before, after = start, len(differing) - stop
    edges = [line for line, room in ((start, before), (stop - 1, after)) if room]
    is_placed = not before or not after or abs(before - after) <= 1
    return is_placed and all(2 * differing[line] > length for line in edges)
