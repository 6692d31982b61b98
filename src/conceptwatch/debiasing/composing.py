"""Makes training images in which a class and its usual surroundings come apart.

Unlike the test's swaps, these pastes go to random places, are mirrored and change their brightness.
"""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..bias.cutouts import paste
from ..bias.neighbours import surroundings
from ..bias.pixels import Move, as_floats, as_type, inpaint, resize_onto
from ..bias.swaps import EDGE, widen
from ..sampling.sample import group_by
from ..tasks import Annotation, Batch, Mask
from .labels import Pasted, after_erasing, after_pasting
from .store import StoredImage

# The shares of images with the object elsewhere, and of those in which it replaces another.
_ELSEWHERE, _REPLACING = 0.6, 0.5
# Of the usual surroundings, the share that stays empty. Of all, the share with a decoy seam.
_EMPTY, _DECOYS = 0.3, 0.5
_PLACES_TRIED = 4
# A pasted object takes on up to this share of the difference in brightness between the images.
_MOST_RELIT = 0.3


@dataclass(frozen=True)
class Plan:
    """Some objects are ``erased`` from the ``base``, and some of the ``source`` are ``pasted``."""

    label: int
    is_elsewhere: bool
    base: StoredImage
    erased: Sequence[int]
    source: StoredImage
    pasted: Sequence[int]


def plan_image(label: int, example: StoredImage, donor: StoredImage, chance: random.Random) -> Plan:
    """The class in the donor's surroundings, or the example's surroundings without the class."""
    labels = donor.annotation.labels
    others = [slot for slot in donor.outlines if labels[slot] != label]
    others = chance.sample(others, min(1, len(others)))
    if chance.random() < _ELSEWHERE:
        erased = others if chance.random() < _REPLACING else []
        return Plan(label, True, donor, erased, example, example.slots_of(label))
    own = [slot for slot, each in enumerate(example.annotation.labels) if each == label]
    return Plan(label, False, example, own, donor, [] if chance.random() < _EMPTY else others)


def compose(plans: Sequence[Plan], has_boxes: bool, chance: random.Random) -> list[Batch]:
    """One image with its labels for each plan. It does not wait for the device."""
    images = [as_floats(plan.base.image).clone() for plan in plans]
    annotations = [plan.base.annotation for plan in plans]
    holes = {n: _hole(plan, has_boxes) for n, plan in enumerate(plans) if plan.erased}
    for places in group_by(holes, lambda place: images[place].shape).values():
        own, usable, _ = zip(*(holes[place] for place in places), strict=True)
        filled = inpaint(torch.stack([images[place] for place in places]), own, usable)
        for place, image in zip(places, filled, strict=True):
            hole, _, ground = holes[place]
            images[place] = image
            annotations[place] = after_erasing(
                annotations[place], plans[place].erased, hole, ground, has_boxes
            )
    made = []
    for plan, image, annotation in zip(plans, images, annotations, strict=True):
        if plan.pasted:
            goal = plan.base.annotation.region(plan.erased[0]) if plan.erased else None
            objects = _paste_objects(plan, image, annotation, goal, chance)
            annotation = after_pasting(annotation, objects, has_boxes)
        if chance.random() < _DECOYS:
            _paste_decoy(plan, image, annotation, has_boxes, chance)
        made.append(Batch([as_type(image, plan.base.image.dtype)], [annotation]))
    return made


def _hole(plan: Plan, has_boxes: bool) -> tuple[Mask, Mask, int | None]:
    """What to erase, the pixels that may fill it, and their class if they have one."""
    own = plan.base.annotation
    region = Mask.union(map(own.region, plan.erased), own.size)
    frame = Mask.from_bounds(plan.base.unpadded, own.size)
    hole, everything = widen(region, EDGE) & frame, own.region_of(own.labels)
    if has_boxes or own.multilabel:
        return hole, frame - everything, None
    near = surroundings(own, region)
    ground = max(near, key=near.__getitem__)
    if near[ground] < 1 - sum(near.values()) and (unlabelled := frame - own.valid).area:
        return hole, unlabelled, None
    return hole, own.region_of([ground]) & frame, ground


def _paste_objects(
    plan: Plan, image: Tensor, annotation: Annotation, goal: Mask | None, chance: random.Random
) -> list[Pasted]:
    source = plan.source.annotation
    for slot in plan.pasted:
        source = source.with_outline(slot, plan.source.outlines[slot])
    [pixels] = resize_onto(Batch([plan.source.image], [source]), image[None], [annotation])
    source = source.resized_to(annotation)
    if chance.random() < 0.5:
        pixels, source = pixels.flip(2), source.flipped(False, True)
    pixels = _relit(pixels, image, chance.uniform(0, _MOST_RELIT))
    region = Mask.union(map(source.region, plan.pasted), source.size)
    boxes = source.boxes[list(plan.pasted)]
    extent = [*np.floor(boxes[:, :2].min(0)).astype(int), *np.ceil(boxes[:, 2:].max(0)).astype(int)]
    down, right = _move(extent, region, plan.base, annotation, goal, chance)
    paste(pixels, region, (down, right), image)
    moved = (boxes + np.array([right, down] * 2)).clip(0, source.size[::-1] * 2)
    outlines = (source.region(slot).shift(down, right) for slot in plan.pasted)
    rows = zip((source.labels[slot] for slot in plan.pasted), outlines, moved, strict=True)
    objects = list(rows)
    if source.multilabel:
        # The pasted pixels can have further classes.
        for slot in sorted(set(range(len(source.labels))) - set(plan.pasted)):
            shared = (source.region(slot) & region).shift(down, right)
            objects.append((source.labels[slot], shared, np.array(shared.bbox)))
    return [each for each in objects if each[1].area]


def _relit(pixels: Tensor, image: Tensor, share: float) -> Tensor:
    """A little towards the brightness of ``image``, within the values that the two have."""
    own, other = pixels[:, ::4, ::4], image[:, ::4, ::4]
    lowest, highest = pixels.aminmax()
    lowest, highest = lowest.minimum(other.min()), highest.maximum(other.max())
    return (pixels + share * (other.mean() - own.mean())).clamp_(lowest, highest)


def _move(
    extent: Sequence[int],
    region: Mask,
    base: StoredImage,
    annotation: Annotation,
    goal: Mask | None,
    chance: random.Random,
) -> Move:
    """Onto ``goal``, or else to the one of a few random places at which it hides the least."""
    lowest = [int(base.unpadded[axis] - extent[axis]) for axis in (1, 0)]
    highest = [
        max(lowest[1 - axis], int(base.unpadded[axis + 2] - extent[axis + 2])) for axis in (1, 0)
    ]
    if goal is not None:
        offsets = [
            (goal.bbox[i] + goal.bbox[i + 2] - extent[i] - extent[i + 2]) // 2 for i in (1, 0)
        ]
        down, right = np.clip(offsets, lowest, highest).tolist()
        return down, right
    small = (n for n, area in enumerate(annotation.areas) if area <= 4 * region.area)
    objects = Mask.union(map(annotation.region, small), annotation.size)
    moves = [
        (chance.randint(lowest[0], highest[0]), chance.randint(lowest[1], highest[1]))
        for _ in range(_PLACES_TRIED)
    ]
    return min(moves, key=lambda move: (region.shift(*move) & objects).area)


def _paste_decoy(
    plan: Plan, image: Tensor, annotation: Annotation, has_boxes: bool, chance: random.Random
) -> None:
    """A piece of plain ground on plain ground, so that a seam says nothing of an object."""
    if not (shapes := list(plan.base.outlines.values())):
        return
    shape, frame = chance.choice(shapes), Mask.from_bounds(plan.base.unpadded, annotation.size)
    if has_boxes or annotation.multilabel or not annotation.labels:
        ground = frame - annotation.region_of(annotation.labels)
    else:
        ground = annotation.region(int(annotation.areas.argmax())) & frame
    (left, top, right, bottom), (height, width) = shape.bbox, annotation.size
    moves = (
        (chance.randint(-top, height - bottom), chance.randint(-left, width - right))
        for _ in range(2 * _PLACES_TRIED)
    )
    fitting = (move for move in moves if (shape.shift(*move) & ground).area == shape.area)
    if (start := next(fitting, None)) and (end := next(fitting, None)):
        paste(image.clone(), shape.shift(*start), (end[0] - start[0], end[1] - start[1]), image)
