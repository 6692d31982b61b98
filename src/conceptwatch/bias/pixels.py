"""Moves and fills regions of a batch of images (N × channels × height × width), on their device."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate, pad

from ..tasks import Annotation, Batch, Mask
from ..tasks.rle import decode_masks

#: Down and right, in pixels.
Move = tuple[int, int]
_SEARCH_SIDE = 48


def as_floats(images: Tensor) -> Tensor:
    return images.to(torch.promote_types(images.dtype, torch.float32))


def as_type(images: Tensor, dtype: torch.dtype) -> Tensor:
    return images.to(dtype) if dtype.is_floating_point else images.round().to(dtype)


def planes(masks: Sequence[Mask], like: Tensor) -> Tensor:
    """N × 1 × height × width."""
    return decode_masks(masks, like.device)[:, None]


def shift(images: Tensor, moves: Sequence[Move]) -> Tensor:
    """What is moved out is lost, and what comes in is zero."""
    height, width = images.shape[-2:]
    moves = [(max(-height, min(d, height)), max(-width, min(r, width))) for d, r in moves]
    pairs = zip(images, moves, strict=True)
    return torch.stack([pad(image, (right, -right, down, -down)) for image, (down, right) in pairs])


def resize_onto(donors: Batch, sources: Tensor, annotations: Sequence[Annotation]) -> Tensor:
    """Each donor's unpadded part, stretched over that of its source. The padding stays."""
    resized = []
    for image, own, source, goal in zip(
        donors.images, donors.annotations, sources, annotations, strict=True
    ):
        if (own.size, own.inside.bbox) == (goal.size, goal.inside.bbox):
            resized.append(as_floats(image))
            continue
        (left, top, right, bottom), (start, up, end, down) = own.inside.bbox, goal.inside.bbox
        part, canvas = as_floats(image[None, :, top:bottom, left:right]), source.clone()
        size = down - up, end - start
        canvas[:, up:down, start:end] = interpolate(part, size, mode="bilinear", antialias=True)
        resized.append(canvas)
    return torch.stack(resized)


def fill_smoothly(images: Tensor, known: Tensor) -> Tensor:
    """The ``known`` pixels as they are, and the others interpolated from ever coarser means."""
    levels = [(images * known, known.to(images))]
    while max(levels[-1][0].shape[2:]) > 1:
        sums, weights = (avg_pool2d(each, 2, ceil_mode=True) for each in levels[-1])
        levels.append((sums, weights))
    filled = levels[-1][0] / levels[-1][1].clamp(min=1e-12)
    for sums, weights in levels[-2::-1]:
        trust = (2 * weights).clamp_(max=1)
        filled = interpolate(filled, sums.shape[2:], mode="bilinear").mul_(1 - trust)
        filled.addcmul_(sums, trust / weights.clamp(min=1e-12))
    return filled


def covering_shift(hole: Mask, wanted: Mask) -> Move:
    """The shortest of the moves that bring the most wanted pixels over the hole."""
    if not hole.area:
        return 0, 0
    scale = min(1, _SEARCH_SIDE / max(hole.size))
    rows, columns = (max(1, round(scale * length)) for length in hole.size)
    small, shape = (
        np.stack([m.coverage((rows, columns)) for m in (hole, wanted)]),
        (2 * rows, 2 * columns),
    )
    spectra = np.fft.rfft2(small, shape)
    covered = np.fft.irfft2(spectra[0] * spectra[1].conj(), shape)
    down, right = (np.fft.fftfreq(2 * n, 0.5 / n) for n in (rows, columns))
    distance = np.hypot(down[:, None], right) / _SEARCH_SIDE
    # Rounded, so that ties fall the same way on every machine.
    merit = (covered / small[0].sum() - 0.1 * distance).round(6)
    row, column = divmod(int(merit.argmax()), 2 * columns)
    return round(down[row] * hole.size[0] / rows), round(right[column] * hole.size[1] / columns)


def texture_from(images: Tensor, wanted: Sequence[Mask], holes: Sequence[Mask]) -> Tensor:
    """Images made of their wanted pixels alone, with as many as can be over the hole."""
    moves = list(map(covering_shift, holes, wanted))
    moved = [mask.shift(*move) for mask, move in zip(wanted, moves, strict=True)]
    return fill_smoothly(shift(images, moves), planes(moved, images))


def blur_over(images: Tensor, holes: Sequence[Mask], usable: Sequence[Mask]) -> Tensor:
    """Each hole closed with the ``usable`` colours at its edge."""
    known = planes([mask - hole for mask, hole in zip(usable, holes, strict=True)], images)
    return torch.where(planes(holes, images), fill_smoothly(images, known), images)


def inpaint(images: Tensor, holes: Sequence[Mask], usable: Sequence[Mask]) -> Tensor:
    """Each hole closed with ``usable`` texture from nearby, tinted to meet its edge."""
    known = [mask - hole for mask, hole in zip(usable, holes, strict=True)]
    texture = texture_from(images, known, holes)
    patch = fill_smoothly(images - texture, planes(known, images)).add_(texture)
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    return torch.where(planes(holes, images), patch.clamp_(low, high), images)
