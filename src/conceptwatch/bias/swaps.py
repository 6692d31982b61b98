"""What a swap is: two images that differ in one thing, and share every seam.

A swap is planned on the host from its annotations, and composed on the device in a batch.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from torch import Tensor

from ..sampling.sample import LARGEST_OBJECT
from ..tasks import Annotation, Batch, Mask

Kind = Literal[
    "background", "margin", "phantom", "place", "synthetic", "rim", "inner rim", "neighbour"
]
RIMS = ("rim", "inner rim")
#: These are compared with the object's original score.
WITHOUT_CONTROL = ("synthetic", "margin")

# Labels miss an object's edge, which would give it away after it is erased.
EDGE = 0.012
# What they miss of it as a rule, as a share of the image's longer side.
_MARGIN = 0.004


@dataclass(frozen=True)
class SwapSpec:
    """A recipe for a control and a foreign image, by the keys of three images.

    Attributes:
        kind: ``"background"`` pastes the object on both donors, where the control's object was.
            ``"margin"`` takes the pixels beside it along. ``"phantom"`` erases it, and cuts the
            same hole in the foreign donor. ``"place"`` pastes it far from one donor's own object,
            and for the control rolls that donor until its object's place is there. ``"synthetic"``
            leaves it on a generated background, for which ``foreign`` is the seed. ``"rim"`` and
            ``"neighbour"`` replace a part of the source with pixels of each donor. So does
            ``"inner rim"``, whose part takes in all of a box that is not surely the object.
        slot: the source's object.
        replaced: the control's object.
        neighbour: the class to replace. One such swap serves all the ``spared`` classes.
        rival: the foreign image's object whose rim is taken.
    """

    kind: Kind
    source: bytes
    control: bytes
    foreign: bytes
    slot: int = 0
    replaced: int = 0
    neighbour: int = 0
    spared: frozenset[int] = frozenset()
    rival: int | None = None


@dataclass(frozen=True)
class SwappedImages:
    """For each swap: its two images, and the foreign one's background with nothing pasted.

    A swap that is not ``possible`` has images that mean nothing.
    """

    control: Batch
    foreign: Batch
    background: Tensor
    possible: Sequence[bool]


def widen(mask: Mask, share: float) -> Mask:
    """Dilated by this share of the image's longer side, and at least a pixel."""
    return mask.dilate(max(1, round(share * max(mask.size))))


def margin(size: tuple[int, int]) -> int:
    """In pixels. In a small image, a whole pixel is more than labels miss."""
    return int(_MARGIN * max(size))


def ignored(annotation: Annotation) -> Mask:
    """What must not serve as a background. Where most is ignored, that is the background."""
    unlabelled = annotation.inside - annotation.valid
    is_ground = 2 * unlabelled.area > annotation.inside.area
    return Mask.union([] if is_ground else [unlabelled], annotation.size)


def rivals(
    labels: Sequence[int], areas: np.ndarray, area: float, usual: Collection[int]
) -> list[int]:
    """The objects whose class is not ``usual``, nearest to ``area`` first. Areas are shares."""
    is_object = (areas > 0) & (areas <= LARGEST_OBJECT)
    slots = np.flatnonzero(is_object & np.array([label not in usual for label in labels], bool))
    return list(slots[np.abs(np.log(areas[slots] / area)).argsort(kind="stable")])
