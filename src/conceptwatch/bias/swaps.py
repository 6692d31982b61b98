"""The two images of a swap. They differ in their background and share every seam."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ..tasks import Target
from .pixels import extent, grown, healed, material, shifted

# Labels miss an object's rim, which would give it away after it is erased.
RIM = 0.012
# A region that covers more of its image is a setting, and not an object in it.
_LARGEST_RIVAL = 0.4
# Objects whose areas differ by no more than this factor can stand in for each other.
_ALIKE = 4


@dataclass(frozen=True)
class Photo:
    """An image in floating point, its labelled objects by slot, and where it is not padding."""

    image: Tensor
    targets: Mapping[int, Target]
    inside: Tensor

    @property
    def labels(self) -> set[int]:
        return {target.label for target in self.targets.values()}

    def region_of(self, labels: Collection[int]) -> Tensor:
        region = torch.zeros_like(self.inside)
        for target in self.targets.values():
            if target.label in labels:
                region |= target.region
        return region

    def fitted_to(self, other: Photo) -> Photo:
        """Stretched over the unpadded part of ``other``."""
        if self.inside.shape == other.inside.shape and torch.equal(self.inside, other.inside):
            return self
        top, left, bottom, right = extent(self.inside)
        up, start, down, end = extent(other.inside)

        def fit(planes: Tensor, canvas: Tensor, mode: str) -> Tensor:
            cropped = planes[None, :, top:bottom, left:right]
            size, smooth = (down - up, end - start), mode == "bilinear"
            canvas[:, up:down, start:end] = interpolate(cropped, size, mode=mode, antialias=smooth)
            return canvas

        def fit_mask(mask: Tensor) -> Tensor:
            return fit(mask[None].byte(), torch.zeros_like(other.inside)[None], "nearest-exact")[0]

        targets = {
            slot: Target(slot, target.label, fit_mask(target.region), other.inside)
            for slot, target in self.targets.items()
        }
        return Photo(fit(self.image, other.image.clone(), "bilinear"), targets, other.inside)


@dataclass(frozen=True)
class Side:
    """One image of a swap, the objects to score on it, and its background with none pasted."""

    image: Tensor
    targets: Mapping[int, Target]
    backdrop: Tensor


class Swap(NamedTuple):
    control: Side
    foreign: Side


def swap_background(
    source: Photo, target: Target, control: Photo, instance: int, foreign: Photo
) -> Swap:
    """On each donor, ``target`` takes the place of an object and so meets its surroundings.

    That is the control's own ``instance``, and the foreign object that is most its size; with no
    such object, the place is the control's. The donors are fitted to ``source``. The replaced
    objects would speak for or against the pasted one, so they are erased, each in both images.
    """
    area, vacated = int(target.region.count_nonzero()), control.targets[instance].region
    rivals = _rivals(foreign, area, control.labels)
    alike = [region for size, region in rivals if area / _ALIKE <= size <= area * _ALIKE]
    moves = [
        _move(target.region, place, source.inside) for place in (vacated, [*alike, vacated][0])
    ]
    placed = [_moved(target, *move, source.inside) for move in moves]
    erased = [vacated, *(region for _, region in rivals[:1])]
    erased += [r & (r & placed[1].region).any() for size, r in rivals if size <= area * _ALIKE]
    hole = grown(reduce(torch.logical_or, erased), RIM) & source.inside
    both = torch.cat([control.image, foreign.image])
    if hole.any():
        both = healed(both, hole, source.inside)
    return Swap(
        *(
            Side(
                torch.where(own.region, shifted(source.image, *move), backdrop),
                {own.slot: own},
                backdrop,
            )
            for own, move, backdrop in zip(placed, moves, both.chunk(2), strict=True)
        )
    )


def _rivals(foreign: Photo, area: int, usual: Collection[int]) -> list[tuple[int, Tensor]]:
    """The areas and regions of the objects that the control lacks, nearest to ``area`` first."""
    regions = [each.region for each in foreign.targets.values() if each.label not in usual]
    whole, *sizes = torch.stack([r.count_nonzero() for r in (foreign.inside, *regions)]).tolist()
    sized = zip(sizes, regions, strict=True)
    rivals = [(size, region) for size, region in sized if 0 < size <= _LARGEST_RIVAL * whole]
    return sorted(rivals, key=lambda rival: max(rival[0] / area, area / rival[0]))


def _moved(target: Target, down: int, right: int, inside: Tensor) -> Target:
    corners = target.corners
    if corners is not None:
        corners = corners + corners.new_tensor([right, down] * 2)
    return replace(
        target, region=shifted(target.region, down, right), valid=inside, corners=corners
    )


def _move(region: Tensor, place: Tensor, inside: Tensor) -> tuple[int, int]:
    """From the middle of ``region`` toward that of ``place``, as far as it stays whole."""
    if not place.any():
        return 0, 0
    own, goal, frame = extent(region), extent(place), extent(inside)
    down, right = (
        min(
            max((goal[i] + goal[i + 2] - own[i] - own[i + 2]) // 2, frame[i] - own[i]),
            frame[i + 2] - own[i + 2],
        )
        for i in (0, 1)
    )
    return down, right


def swap_neighbour(
    source: Photo, neighbour: int, spared: Collection[int], control: Photo, foreign: Photo
) -> Swap | None:
    """Replace one class's pixels: with that class from ``control``, and with other things.

    The ``spared`` classes keep their pixels and never fill the hole. None if there is nothing to
    replace, or nothing to replace it with.
    """
    hole = source.region_of([neighbour]) & ~source.region_of(spared)
    alike = control.region_of([neighbour]) & ~control.region_of(spared)
    other = ~grown(foreign.region_of([neighbour, *spared]), RIM) & foreign.inside
    if not (hole.any() and alike.any() and other.any()):
        return None
    fillers = material(control.image, alike, hole), material(foreign.image, other, hole)
    return Swap(*(Side(torch.where(hole, f, source.image), source.targets, f) for f in fillers))
