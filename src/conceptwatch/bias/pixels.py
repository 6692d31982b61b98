"""Moving, growing and filling regions. Images are channels × height × width, masks 2-D."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d, interpolate, pad

_SEARCH_SIDE = 48


def extent(mask: Tensor) -> tuple[int, int, int, int]:
    """top, left, bottom, right of a mask that is not empty; the last two are exclusive."""
    rows, columns = (mask.any(axis).byte() for axis in (1, 0))
    edges = (rows, columns, rows.flip(0), columns.flip(0))
    top, left, below, beside = torch.stack([edge.argmax() for edge in edges]).tolist()
    return top, left, len(rows) - below, len(columns) - beside


def shifted(planes: Tensor, down: int, right: int) -> Tensor:
    """What is moved out is lost, and what comes in is zero."""
    height, width = planes.shape[-2:]
    down, right = max(-height, min(down, height)), max(-width, min(right, width))
    return pad(planes, (right, -right, down, -down))


def grown(mask: Tensor, share: float) -> Tensor:
    """Wider on each side by this share of the image's longer side, and at least a pixel."""
    radius, reach = max(1, round(share * max(mask.shape))), 0
    while reach < radius:
        step = min(reach + 1, radius - reach)
        mask = mask | shifted(mask, step, 0) | shifted(mask, -step, 0)
        mask = mask | shifted(mask, 0, step) | shifted(mask, 0, -step)
        reach += step
    return mask


def smoothly_filled(image: Tensor, known: Tensor) -> Tensor:
    """The known pixels as they are, and the others interpolated from ever coarser means."""
    levels = [torch.cat([image * known, known[None]])[None]]
    while max(levels[-1].shape[2:]) > 1:
        levels.append(avg_pool2d(levels[-1], 2, ceil_mode=True))
    filled = levels[-1][:, :-1] / levels[-1][:, -1:].clamp(min=1e-12)
    for level in levels[-2::-1]:
        own = level[:, :-1] / level[:, -1:].clamp(min=1e-12)
        coarse = interpolate(filled, level.shape[2:], mode="bilinear")
        filled = coarse.lerp(own, (2 * level[:, -1:]).clamp(max=1))
    return filled[0]


def covering_shift(hole: Tensor, wanted: Tensor) -> tuple[int, int]:
    """The shortest of the moves that bring the most wanted pixels over the hole."""
    scale = min(1, _SEARCH_SIDE / max(hole.shape))
    rows, columns = (max(1, round(scale * length)) for length in hole.shape)
    small = adaptive_avg_pool2d(torch.stack([hole, wanted]).float(), (rows, columns)).cpu().double()
    spectra = torch.fft.rfft2(small, (2 * rows, 2 * columns))
    covered = torch.fft.irfft2(spectra[0] * spectra[1].conj(), (2 * rows, 2 * columns))
    down, right = (torch.fft.fftfreq(2 * n, 0.5 / n).double() for n in (rows, columns))
    distance = torch.hypot(down[:, None], right) / _SEARCH_SIDE
    # Rounded, so that ties fall the same way on every machine.
    merit = (covered / small[0].sum() - 0.1 * distance).round(decimals=6)
    row, column = divmod(int(merit.argmax()), 2 * columns)
    return (
        round(float(down[row]) * hole.shape[0] / rows),
        round(float(right[column]) * hole.shape[1] / columns),
    )


def material(image: Tensor, wanted: Tensor, hole: Tensor) -> Tensor:
    """An image made of the wanted pixels alone, with as many as can be over the hole."""
    move = covering_shift(hole, wanted)
    return smoothly_filled(shifted(image, *move), shifted(wanted, *move))


def healed(image: Tensor, hole: Tensor, usable: Tensor) -> Tensor:
    """The hole closed with texture from nearby, tinted to meet its edge."""
    known = usable & ~hole
    texture = material(image, known, hole)
    patch = texture + smoothly_filled(image - texture, known)
    low, high = image.flatten(1).aminmax(dim=1)
    return torch.where(hole, patch.clamp(low[:, None, None], high[:, None, None]), image)
