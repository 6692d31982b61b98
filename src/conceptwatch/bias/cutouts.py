"""Takes an object out of its image: its outline if it has only a box, and its soft edge."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate, max_pool2d

from ..tasks import Annotation, Mask
from ..tasks.rle import Bounds, encode_masks
from .pixels import Move, as_floats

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
_MOST_OPAQUE_EDGE = 0.5


def estimate_outline(image: Tensor, annotation: Annotation, slot: int) -> Mask:
    """The box without the corners and sides that have the colours of what lies around it."""
    box = annotation.region(slot)
    left, top, right, bottom = box.bbox
    reach = max(2, round(_RING * max(right - left, bottom - top)))
    taken = annotation.region_of([annotation.labels[slot]])
    # What clings to the object shows only in a narrow ring.
    narrow, wide = (
        (box.dilate(each) & annotation.inside) - taken for each in (reach // 3 or 1, reach)
    )
    if not narrow.area or min(right - left, bottom - top) < 4:
        return box
    rows, columns = min(_CELLS, bottom - top), min(_CELLS, right - left)
    cells = as_floats(image[None, :, top:bottom, left:right])
    cells = interpolate(cells, (rows, columns), mode="nearest-exact")[0].flatten(1).T
    rings = [ring.spread_pixels(_CELLS**2 // 2) for ring in (narrow, wide)]
    down, across = torch.from_numpy(np.concatenate(rings, 1)).to(image.device)
    colours = torch.cat([cells, as_floats(image[:, down, across]).T]).float().cpu()
    width = _BANDWIDTH * colours.var(0).sum().sqrt().clamp(min=1e-12)
    likeness = torch.cdist(colours[: len(cells)], colours).div_(width).square_().div_(-2)
    parts = (
        likeness.clamp_(min=-30)
        .exp_()
        .fill_diagonal_(0)
        .split([len(cells), *(r.shape[1] for r in rings)], 1)
    )
    in_box, in_narrow, in_wide = (part.mean(1) for part in parts)
    commonness = (in_narrow.maximum(in_wide) / in_box).view(rows, columns).numpy()
    own = commonness < _GROUND
    is_crisp = (own & (commonness > _DOUBTFUL)).mean() < _FEW
    filled = _between(own, 0) & _between(own, 1) if is_crisp else _convex_hull(own)
    span = min(filled.any(0).mean(), filled.any(1).mean())
    if own.mean() < max(_LEAST_AREA, _LEAST_SOLID * filled.mean()) or span < _LEAST_SPAN:
        return box
    [small] = encode_masks(torch.from_numpy(filled)[None])
    return small.resize((0, 0, columns, rows), box.bbox, box.size)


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
