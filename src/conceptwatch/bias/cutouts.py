"""Takes an object out of its image: its outline if it has only a box, and its soft edge."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, max_pool2d

from ..batching import on_device, to_host
from ..tasks import Annotation, Batch, Mask
from ..tasks.rle import Bounds, encode_masks
from .pixels import Move

# A box is looked at in so many cells a side at most, with a ring of this share around it.
_CELLS, _RING = 24, 0.15
# Colours are alike within this share of their spread.
_BANDWIDTH = 0.15
# A colour is the ground's if it is at least this common in the ring, beside the box.
_GROUND = 0.9
# It is doubtful from this on. With few doubtful cells, an outline may be concave.
_DOUBTFUL, _FEW = 0.1, 0.03
# An outline that is smaller, spans less of its box or is mostly gaps has lost a part of the object.
_LEAST_AREA, _LEAST_SPAN, _LEAST_SOLID = 0.15, 0.8, 0.4
# A colour that is less common than this in the ring is surely the object's.
_SURE = 0.3
_MOST_OPAQUE_EDGE = 0.5


def estimate_outlines(batch: Batch, slots: Sequence[int]) -> list[tuple[Mask, Mask]]:
    """For one box of each image: the most and the least of it that may be the object.

    Both leave out the colours of what lies around the box. The first keeps what is in doubt.
    """
    pairs = list(zip(batch.annotations, slots, strict=True))
    rings = [_rings(*pair) for pair in pairs]
    boxes = [annotation.region(slot) for annotation, slot in pairs]
    colours = to_host(list(map(_colours, batch.images, boxes, rings)))
    return list(map(_outlines, colours, boxes, rings))


def _rings(annotation: Annotation, slot: int) -> list[np.ndarray]:
    """Pixels of two rings around a box. What clings to the object shows only in the narrow one."""
    box = annotation.region(slot)
    left, top, right, bottom = box.bbox
    reach = max(2, round(_RING * max(right - left, bottom - top)))
    free = annotation.inside - annotation.region_of([annotation.labels[slot]])
    rings = (
        Mask.from_bounds((left - n, top - n, right + n, bottom + n), box.size)
        for n in (reach // 3 or 1, reach)
    )
    return [(ring & free).spread_pixels(_CELLS**2 // 2) for ring in rings]


def _grid(box: Mask) -> tuple[int, int]:
    left, top, right, bottom = box.bbox
    return min(_CELLS, bottom - top), min(_CELLS, right - left)


def _colours(image: Tensor, box: Mask, rings: Sequence[np.ndarray]) -> Tensor:
    """pixels × channels: the middles of the box's cells, and then the rings."""
    (left, top, right, bottom), (rows, columns) = box.bbox, _grid(box)
    middles = np.indices((rows, columns)).reshape(2, -1) + 0.5
    cells = middles * [[bottom - top], [right - left]] // [[rows], [columns]] + [[top], [left]]
    down, across = on_device(np.concatenate([cells.astype(int), *rings], 1), image.device)
    return image[:, down, across].T.float()


def _outlines(colours: Tensor, box: Mask, rings: Sequence[np.ndarray]) -> tuple[Mask, Mask]:
    rows, columns = _grid(box)
    if not rings[0].size or min(rows, columns) < 4:
        return box, box
    width = _BANDWIDTH * colours.var(0).sum().sqrt().clamp(min=1e-12)
    likeness = torch.cdist(colours[: rows * columns], colours).div_(width).square_().div_(-2)
    likeness.clamp_(min=-30).exp_().fill_diagonal_(0)
    parts = likeness.split([rows * columns, *(ring.shape[1] for ring in rings)], 1)
    in_box, in_narrow, in_wide = (part.mean(1) for part in parts)
    commonness = (in_narrow.maximum(in_wide) / in_box).view(rows, columns).numpy()

    def enlarged(cells: np.ndarray) -> Mask:
        [small] = encode_masks(torch.from_numpy(cells)[None])
        return small.resize((0, 0, columns, rows), box.bbox, box.size)

    own, sure = commonness < _GROUND, commonness < _SURE
    is_crisp = (own & (commonness > _DOUBTFUL)).mean() < _FEW
    filled = _between(own, 0) & _between(own, 1) if is_crisp else _convex_hull(own)
    span = min(filled.any(0).mean(), filled.any(1).mean())
    is_whole = own.mean() >= max(_LEAST_AREA, _LEAST_SOLID * filled.mean()) and span >= _LEAST_SPAN
    most = enlarged(filled) if is_whole else box
    if sure.mean() < _LEAST_AREA:
        return most, most
    return most, enlarged(sure)


def _between(mask: np.ndarray, axis: int) -> np.ndarray:
    """From its first pixel along ``axis`` to its last."""
    from_the_end = np.flip(np.flip(mask, axis).cumsum(axis), axis)
    return (mask.cumsum(axis) > 0) & (from_the_end > 0)


def _convex_hull(mask: np.ndarray) -> np.ndarray:
    """With 32 sides."""
    angles = np.linspace(0, 2 * np.pi, 32, endpoint=False)
    reaches = np.indices(mask.shape).transpose(1, 2, 0) @ [np.sin(angles), np.cos(angles)]
    hull: np.ndarray = (reaches <= reaches[mask].max(0) + 1e-6).all(2)
    return hull


def paste(image: Tensor, region: Mask, move: Move, backgrounds: Tensor) -> None:
    """Put the ``region`` of ``image`` on each of the backgrounds, in place.

    A camera blends an object into the pixels beside it. A model that was trained with copy-paste
    knows a paste by the lack of that, and then disregards the context. So the blend comes along.
    """
    left, top, right, bottom = _window(region, move)
    size = bottom - top, right - left
    if not region.area or min(size) <= 0:
        return
    pixels = image[:, top:bottom, left:right]
    own = region.shift(-top, -left, size).to_tensor(image.device)[None].to(pixels)
    near = max_pool2d(own, 3, 1, 1)
    colour, ground = _local_mean(pixels, own, 3), _local_mean(pixels, 1 - near, 5)
    contrast = colour - ground
    share = ((pixels - ground) * contrast).sum(0) / contrast.square().sum(0).clamp(min=1e-12)
    opacity = own + (near - own) * share.clamp(0, _MOST_OPAQUE_EDGE)
    down, across = move
    goal = backgrounds[..., top + down : bottom + down, left + across : right + across]
    goal.lerp_(torch.where(own > 0, pixels, colour), opacity)


def _window(region: Mask, move: Move) -> Bounds:
    """The region and three pixels around it, as far as they are in the image before and after."""
    (left, top, right, bottom), (height, width), (down, across) = region.bbox, region.size, move
    return (
        max(left - 3, 0, -across),
        max(top - 3, 0, -down),
        min(right + 3, width, width - across),
        min(bottom + 3, height, height - down),
    )


def _local_mean(pixels: Tensor, weights: Tensor, side: int) -> Tensor:
    """Where nothing near has a weight, the pixel itself."""
    sums = avg_pool2d(torch.cat([pixels * weights, weights]), side, 1, side // 2)
    return torch.where(sums[-1:] > 0, sums[:-1] / sums[-1:], pixels)
