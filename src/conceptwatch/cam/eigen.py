"""Eigen-CAM (Muhammad and Yeasin, 2020)."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..batching import on_device, to_host
from .activations import Frame, unit_range


def principal_projections(levels: Sequence[Tensor]) -> list[Tensor]:
    """images × channels × rows × columns, each image projected on its first principal component."""
    centred = [
        (level - level.mean((2, 3), keepdim=True)).flatten(2).nan_to_num_(0, 0, 0)
        for level in levels
    ]
    # The smaller of the two Gram matrices has the same leading direction.
    sides = [each if each.shape[1] <= each.shape[2] else each.mT for each in centred]
    grams, found = to_host([side @ side.mT for side in sides]), []
    for level, values, side, gram in zip(levels, centred, sides, grams, strict=True):
        leading = torch.linalg.eigh(gram.double().nan_to_num(0, 0, 0))[1][..., -1].to(gram)
        leading = on_device(leading, level.device)[:, None]
        found.append((leading @ values if side is values else leading).view(-1, *level.shape[2:]))
    return found


def eigen_maps(levels: Sequence[Tensor], frame: Frame, objects: Tensor) -> Tensor:
    """images × height × width. The levels count alike.

    The decomposition leaves the sign open. It makes a map high on the predicted ``objects``, or,
    where those say nothing, on the smaller part of the image.
    """
    total, centred = torch.zeros_like(objects), objects - objects.mean((1, 2), keepdim=True)
    for projection in principal_projections(levels):
        agreement = (frame.upsampled(projection) * centred).sum((1, 2))
        sign = torch.where(agreement != 0, agreement, projection.pow(3).sum((1, 2))) < 0
        signed = torch.where(sign[:, None, None], -projection, projection)
        total += frame.upsampled(unit_range(signed.relu_()))
    return unit_range(total)
