"""The two images of a swap. They differ in their background and share every seam.

A swap is planned on the host from its annotations, and composed on the device in a batch.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..tasks import Annotation, Batch, Mask
from .pixels import Move, as_floats, as_type, inpaint, planes, resize_onto, shift, texture_from

# Labels miss an object's rim, which would give it away after it is erased.
RIM = 0.012
# A region that covers more of its image is a setting, and not an object in it.
_LARGEST_RIVAL = 0.4
# Objects whose areas differ by no more than this factor can stand in for each other.
_ALIKE = 4


@dataclass(frozen=True)
class SwapSpec:
    """A recipe for two images, by the keys of three.

    Either the object ``pasted`` takes the place of the control's object ``replaced``. Or the class
    ``neighbour`` is replaced in the source, which serves all the ``spared`` classes at once.
    """

    source: bytes
    control: bytes
    foreign: bytes
    pasted: int | None = None
    replaced: int | None = None
    neighbour: int | None = None
    spared: frozenset[int] = frozenset()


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


def paste_objects(
    specs: Sequence[SwapSpec], sources: Batch, controls: Batch, foreigners: Batch
) -> SwappedImages:
    """On each donor the object takes the place of another, and so meets its surroundings."""
    images, own = as_floats(sources.stacked()), sources.annotations
    triples = zip(specs, own, controls.annotations, foreigners.annotations, strict=True)
    holes, *moves = zip(*(plan_paste(*each) for each in triples), strict=True)
    donors = torch.cat([resize_onto(each, images, own) for each in (controls, foreigners)], 1)
    backgrounds = inpaint(donors, holes, [each.inside for each in own]).chunk(2, 1)
    sides = []
    for background, side_moves in zip(backgrounds, moves, strict=True):
        placed = [
            annotation.with_moved_object(spec.pasted, *move)
            for annotation, spec, move in zip(own, specs, side_moves, strict=True)
            if spec.pasted is not None
        ]
        regions = planes([each.region(0) for each in placed], images)
        pasted = torch.where(regions, shift(images, side_moves), background)
        sides.append(Batch(as_type(pasted, sources.images[0].dtype), placed, sources.as_list))
    possible = [each.region(0).area > 0 for each in sides[0].annotations]
    return SwappedImages(sides[0], sides[1], backgrounds[1], possible)


def plan_paste(
    spec: SwapSpec, source: Annotation, control: Annotation, foreign: Annotation
) -> tuple[Mask, Move, Move]:
    """What to erase from both donors, and how far the object moves on each.

    Its place is that of the control's replaced object, and that of the foreign object that is most
    its size; with no such object, the control's again. The replaced objects would speak for or
    against the pasted one, so they are erased, each in both images.
    """
    assert spec.pasted is not None and spec.replaced is not None
    control, foreign = control.resized_to(source), foreign.resized_to(source)
    region, vacated = source.region(spec.pasted), control.region(spec.replaced)
    area = max(1, region.area)
    rivals = _rivals(foreign, area, set(control.labels))
    alike = [slot for slot in rivals[:1] if area / _ALIKE <= foreign.areas[slot] <= area * _ALIKE]
    place = foreign.region(alike[0]) if alike else vacated
    moves = _move(region, vacated, source.inside), _move(region, place, source.inside)
    placed = region.shift(*moves[1])
    left, top, right, bottom = placed.bbox
    is_near = (foreign.boxes[:, :2] <= (right, bottom)) & (foreign.boxes[:, 2:] >= (left, top))
    is_near = is_near.all(1) & (foreign.areas <= area * _ALIKE)
    covered = [slot for slot in rivals if is_near[slot] and (foreign.region(slot) & placed).area]
    erased = Mask.union([vacated, *map(foreign.region, rivals[:1] + covered)], source.size)
    return widen(erased, RIM) & source.inside, *moves


def _rivals(foreign: Annotation, area: int, usual: Collection[int]) -> list[int]:
    """The slots of the objects whose class the control lacks, nearest to ``area`` first."""
    areas = foreign.areas
    is_object = (areas > 0) & (areas <= _LARGEST_RIVAL * foreign.inside.area)
    slots = np.flatnonzero(is_object & ~np.isin(foreign.labels, list(usual)))
    return list(slots[np.abs(np.log(areas[slots] / area)).argsort(kind="stable")])


def _move(region: Mask, place: Mask, inside: Mask) -> Move:
    """From the middle of ``region`` toward that of ``place``, as far as it stays whole."""
    if not place.area:
        return 0, 0
    own, goal, frame = region.bbox, place.bbox, inside.bbox
    right, down = (
        min(
            max((goal[i] + goal[i + 2] - own[i] - own[i + 2]) // 2, frame[i] - own[i]),
            frame[i + 2] - own[i + 2],
        )
        for i in (0, 1)
    )
    return down, right


def replace_neighbours(
    specs: Sequence[SwapSpec], sources: Batch, controls: Batch, foreigners: Batch
) -> SwappedImages:
    """Replace one class's pixels: with that class from the control, and with other things."""
    images, own = as_floats(sources.stacked()), sources.annotations
    triples = zip(specs, own, controls.annotations, foreigners.annotations, strict=True)
    plans = [_plan_replacement(*each) for each in triples]
    holes, *wanted = zip(*plans, strict=True)
    fillers = [
        texture_from(resize_onto(donors, images, own), masks, holes)
        for donors, masks in zip((controls, foreigners), wanted, strict=True)
    ]
    in_hole, dtype = planes(holes, images), sources.images[0].dtype
    control, foreign = (
        Batch(as_type(torch.where(in_hole, filler, images), dtype), own, sources.as_list)
        for filler in fillers
    )
    return SwappedImages(control, foreign, fillers[1], [all(m.area for m in p) for p in plans])


def _plan_replacement(
    spec: SwapSpec, source: Annotation, control: Annotation, foreign: Annotation
) -> tuple[Mask, Mask, Mask]:
    """The hole, and each donor's pixels that may fill it. Spared classes are in none of them."""
    assert spec.neighbour is not None
    control, foreign = control.resized_to(source), foreign.resized_to(source)
    hole, alike = (
        each.region_of([spec.neighbour]) - each.region_of(spec.spared) for each in (source, control)
    )
    return (
        hole,
        alike,
        foreign.inside - widen(foreign.region_of({spec.neighbour, *spec.spared}), RIM),
    )
