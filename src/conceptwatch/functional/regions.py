"""Boxes as pixels."""

from __future__ import annotations

import torch
from torch import Tensor


def pixel_bounds(corners: Tensor, size: tuple[int, int]) -> Tensor:
    """boxes × 4 (xyxy) in whole pixels of the image. Right and bottom are exclusive.

    A box has the pixels whose centres lie in it, or else the nearest.
    """
    middle = (corners[:, :2] + corners[:, 2:]) / 2
    reach = ((corners[:, 2:] - corners[:, :2]) / 2).clamp(min=0.5)
    bounds = torch.cat([(middle - reach - 0.5).ceil(), (middle + reach + 0.5).floor()], 1)
    bounds[:, 0::2].clamp_(0, size[1])
    bounds[:, 1::2].clamp_(0, size[0])
    return bounds.long()


def box_region(corners: Tensor, size: tuple[int, int]) -> Tensor:
    """The pixels (height × width) in one box or in any of several (xyxy)."""
    left, top, right, bottom = pixel_bounds(corners.reshape(-1, 4).float(), size).T
    steps = torch.zeros(size[0] + 1, size[1] + 1, dtype=torch.int32, device=corners.device)
    # Summed along both axes, these four marks give each box's pixels a one.
    marks = ((top, left, 1), (top, right, -1), (bottom, left, -1), (bottom, right, 1))
    for rows, columns, sign in marks:
        steps.index_put_((rows, columns), steps.new_full((), sign), accumulate=True)
    return steps.cumsum_(0).cumsum_(1)[:-1, :-1] > 0
