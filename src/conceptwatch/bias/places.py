"""Other places in an image, for a class that has no foreign images."""

from __future__ import annotations

import random
from itertools import product

import torch
from torch import Tensor

from ..tasks import Annotation, Mask
from .pixels import Move
from .swaps import EDGE, SwapSpec, widen

# A blank is of one colour within this share of the range. So much of an object may lie on it.
_BLANK, _MOST_ON_BLANK = 0.03, 0.05


def far_move(region: Mask, move: Move, inside: Mask, spec: SwapSpec) -> Move:
    """On from ``move`` by half the room that the region has: across, down, or both."""
    own, frame = region.bbox, inside.bbox
    steps = random.Random(spec.source + spec.control).choice([(1, 0), (0, 1), (1, 1)])
    far = []
    for axis, start, step in zip((1, 0), move, steps, strict=True):
        least, room = (
            frame[axis] - own[axis],
            frame[axis + 2] - frame[axis] - own[axis + 2] + own[axis],
        )
        far.append(least + (start - least + step * (room + 1) // 2) % max(1, room + 1))
    return far[0], far[1]


def is_in_view(source: Tensor, donor: Tensor, placed: Annotation) -> Tensor:
    """Whether the object keeps off the blank around an endoscope's or a scanner's field of view.

    That blank has the colour of the corners, which is the same in both images.
    """
    left, top, right, bottom = placed.inside.bbox
    corners = list(product((top, bottom - 1), (left, right - 1)))
    ours, theirs = (
        torch.stack([image[:, y, x, None, None] for y, x in corners]).sort(0).values[1]
        for image in (source, donor)
    )
    alike = _BLANK * (donor.max() - donor.min())
    is_blank = (((donor - theirs).abs() <= alike) & ((ours - theirs).abs() <= alike)).all(0)
    near = widen(placed.region(0), EDGE)
    return (is_blank & near.to_tensor(donor.device)).sum() <= _MOST_ON_BLANK * near.area
