"""Takes an object out of its image with its soft edge, and puts it on another."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, max_pool2d

from ..tasks import Mask
from ..tasks.rle import Bounds
from .pixels import Move

_MOST_OPAQUE_EDGE = 0.5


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
