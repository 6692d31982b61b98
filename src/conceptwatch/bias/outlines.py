"""Estimates the outline of an object that has only a box."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate

from ..batching import on_device, to_host
from ..tasks import Batch, Mask
from ..tasks.rle import encode_masks
from .shapes import BOX, CELLS, MIDDLES, object_chances

# A box is compared with a ring of this share around it.
_RING = 0.15
# Colours are alike within this share of their spread.
_BANDWIDTH = 0.15
# A colour is the ground's if it is at least this common in the ring, beside the box.
_GROUND = 0.9
# It is doubtful from this on. With few doubtful cells, the colours alone give the outline.
_DOUBTFUL, _FEW = 0.1, 0.03
# An outline that is smaller, spans less of its box or is mostly gaps has lost a part of the object.
_LEAST_AREA, _LEAST_SPAN, _LEAST_SOLID = 0.15, 0.8, 0.4
# A colour that is less common than this in the ring is surely the object's.
_SURE = 0.3
# A patch is broad where it covers this share of a square of so many cells a side.
_BROAD, _SQUARE = 0.8, 9
# What encloses it may have gaps of under so many cells.
_GAP = 5
# Neither a colour nor the shape is ever certain.
_RAREST, _COMMONEST = 0.025, 20


class _Probes(NamedTuple):
    """The pixels that are looked at for one box. Each is 2 × count: rows and columns."""

    cells: np.ndarray
    narrow_ring: np.ndarray
    wide_ring: np.ndarray
    with_margin: np.ndarray


def estimate_outlines(batch: Batch, slots: Sequence[int]) -> list[tuple[Mask, Mask]]:
    """For one box of each image: what is probably the object, and what surely is.

    Both leave out the colours of what lies around the box.
    """
    pairs = list(zip(batch.annotations, slots, strict=True))
    boxes = [annotation.region(slot) for annotation, slot in pairs]
    grounds = [own.inside - own.region_of([own.labels[slot]]) for own, slot in pairs]
    probes = list(map(_probes, boxes, grounds))
    colours = to_host(list(map(_colours, batch.images, probes)))
    with torch.autocast("cpu", enabled=False):
        return list(map(_outlines, colours, probes, boxes, grounds))


def _grid(box: Mask) -> tuple[int, int]:
    left, top, right, bottom = box.bbox
    return min(CELLS, bottom - top), min(CELLS, right - left)


def _probes(box: Mask, ground: Mask) -> _Probes:
    """What clings to the object shows only in the narrow ring."""
    left, top, right, bottom = box.bbox

    def pixels(down: np.ndarray, across: np.ndarray) -> np.ndarray:
        places = top + down * (bottom - top), left + across * (right - left)
        return np.floor(np.meshgrid(*places, indexing="ij")).reshape(2, -1).astype(int)

    def ring(reach: int) -> np.ndarray:
        bounds = left - reach, top - reach, right + reach, bottom + reach
        return (Mask.from_bounds(bounds, box.size) & ground).spread_pixels(CELLS**2 // 2)

    reach = max(2, round(_RING * max(right - left, bottom - top)))
    cells = pixels(*((np.arange(count) + 0.5) / max(1, count) for count in _grid(box)))
    return _Probes(cells, ring(reach // 3 or 1), ring(reach), pixels(MIDDLES, MIDDLES))


def _colours(image: Tensor, probes: _Probes) -> Tensor:
    """pixels × channels."""
    places = np.concatenate(probes, 1).clip(0, np.array(image.shape[1:])[:, None] - 1)
    down, across = on_device(places, image.device)
    return image[:, down, across].T.float()


def _outlines(colours: Tensor, probes: _Probes, box: Mask, ground: Mask) -> tuple[Mask, Mask]:
    rows, columns = _grid(box)
    if not probes.narrow_ring.size or min(rows, columns) < 4:
        return box, box
    *near, with_margin = colours.split([each.shape[1] for each in probes])
    commonness = _commonness(near).view(rows, columns).numpy()

    def enlarged(cells: np.ndarray) -> Mask:
        [small] = encode_masks(torch.from_numpy(cells)[None])
        return small.resize((0, 0, columns, rows), box.bbox, box.size)

    own, sure = commonness < _GROUND, commonness < _SURE
    outline = _filled(own)
    if (own & (commonness > _DOUBTFUL)).mean() >= _FEW or not _is_whole(own, outline):
        chances = _chances(with_margin, ground.contains(probes.with_margin), (rows, columns))
        # Bayes's rule, with the shape as the prior.
        chances = chances.clip(_RAREST, 1 - _RAREST)
        outline = _filled(chances / (1 - chances) > commonness.clip(_RAREST, _COMMONEST))
    if not outline.any():
        return box, box
    sure &= outline
    if sure.mean() < _LEAST_AREA:
        return enlarged(outline), enlarged(outline)
    # What clings to an object is thin, and what shows through it has the ground's colour.
    is_middle = _share_nearby(own & ~sure, _SQUARE) > _BROAD
    is_broad = _share_nearby(is_middle, _SQUARE) > 0
    is_enclosed = _filled(_share_nearby(sure, _GAP) > 0)
    return enlarged(outline), enlarged(sure | (is_broad & is_enclosed & outline))


def _is_whole(own: np.ndarray, outline: np.ndarray) -> bool:
    span = min(outline.any(0).mean(), outline.any(1).mean())
    return bool(
        own.mean() >= max(_LEAST_AREA, _LEAST_SOLID * outline.mean()) and span >= _LEAST_SPAN
    )


def _commonness(colours: Sequence[Tensor]) -> Tensor:
    """Of each cell's colour in the ring that has more of it, beside that in the box."""
    together = torch.cat(list(colours))
    width = _BANDWIDTH * together.var(0).sum().sqrt().clamp(min=1e-12)
    likeness = torch.cdist(colours[0], together).div_(width).square_().div_(-2)
    likeness.clamp_(min=-30).exp_().fill_diagonal_(0)
    in_box, in_narrow, in_wide = (p.mean(1) for p in likeness.split(list(map(len, colours)), 1))
    return in_narrow.maximum(in_wide) / in_box


def _chances(colours: Tensor, is_ground: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
    is_known = torch.from_numpy(is_ground).view(len(MIDDLES), -1)
    is_known[BOX] = True
    chances = object_chances(colours.T.unflatten(1, is_known.shape), is_known)
    return interpolate(chances[None, None], grid, mode="area")[0, 0].numpy()


def _share_nearby(mask: np.ndarray, side: int) -> np.ndarray:
    return avg_pool2d(torch.from_numpy(mask)[None].float(), side, 1, side // 2)[0].numpy()


def _filled(mask: np.ndarray) -> np.ndarray:
    """With what lies between its pixels both across and down."""
    filled: np.ndarray = _between(mask, 0) & _between(mask, 1)
    return filled


def _between(mask: np.ndarray, axis: int) -> np.ndarray:
    """From its first pixel along ``axis`` to its last."""
    from_the_end = np.flip(np.flip(mask, axis).cumsum(axis), axis)
    return (mask.cumsum(axis) > 0) & (from_the_end > 0)
