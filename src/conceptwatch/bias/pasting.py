"""Swaps that take an object and its background apart."""

from __future__ import annotations

import random
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ..batching import to_host
from ..tasks import Annotation, Batch, Mask
from .cutouts import paste
from .pixels import Move, as_floats, as_type, blur_over, inpaint, planes, resize_onto
from .places import far_move, is_in_view
from .swaps import EDGE, SwappedImages, SwapSpec, ignored, margin, rivals, widen

# An object that is this much larger than the pasted one is a ground for it.
_LARGER = 4
# Synthetic backgrounds: cells a side, and how far their colours go from one flat colour.
_PATTERNS = ((1, 0.0), (1, 0.0), (4, 0.5), (64, 0.15))


def paste_objects(
    specs: Sequence[SwapSpec], sources: Batch, controls: Batch, foreigners: Batch
) -> SwappedImages:
    """On both donors the object goes where the control's own was, so only its context differs.

    For a phantom the source is its own control, and nothing is pasted.
    """
    images, own = as_floats(sources.stacked()), sources.annotations
    triples = zip(specs, own, controls.annotations, foreigners.annotations, strict=True)
    holes, moves = zip(*(plan_paste(*each) for each in triples), strict=True)
    donors = torch.cat([resize_onto(each, images, own) for each in (controls, foreigners)], 1)
    # Texture from elsewhere could bring an unlabelled object into a phantom's hole.
    fill = blur_over if specs[0].kind == "phantom" else inpaint
    backgrounds = fill(donors, holes, [each.inside for each in own]).unflatten(1, (2, -1))
    pairs, placed = backgrounds.clone(), []
    for spec, image, annotation, move, pair in zip(specs, images, own, moves, pairs, strict=True):
        region = annotation.region(spec.slot)
        if spec.kind == "place":
            # At one position on both sides, as a model that knows where to look is not biased.
            usual, move = move, far_move(region, move, annotation.inside, spec)
            left, top, right, bottom = annotation.inside.bbox
            picture = pair[0, :, top:bottom, left:right]
            picture[:] = picture.roll((move[0] - usual[0], move[1] - usual[1]), (1, 2))
        elif spec.kind == "margin":
            region = region.dilate(margin(region.size)) & annotation.inside
        placed.append(annotation.with_moved_object(spec.slot, *move))
        if spec.kind != "phantom":
            paste(image, region, move, pair)
    possible = [
        each.region(0).area > 0 and (each.inside - hole).area > 0
        for each, hole in zip(placed, holes, strict=True)
    ]
    if specs[0].kind == "place":
        in_view = to_host(list(map(is_in_view, images, donors.chunk(2, 1)[1], placed)))
        possible = [
            is_possible and bool(seen) for is_possible, seen in zip(possible, in_view, strict=True)
        ]
    return _swapped(pairs, placed, sources, backgrounds[:, 1], possible)


def plan_paste(
    spec: SwapSpec, source: Annotation, control: Annotation, foreign: Annotation
) -> tuple[Mask, Move]:
    """What to erase from both donors, and how far the object moves.

    The control's object, the foreign object that is most its size and those that it would cover
    would speak for or against the pasted one. They are erased, each in both images.
    """
    control, foreign = control.resized_to(source), foreign.resized_to(source)
    region, vacated = source.region(spec.slot), control.region(spec.replaced)
    move = _move(region, vacated, source.inside)
    if spec.kind == "phantom":
        vacated, move = source.region_of([source.labels[spec.slot]]), (0, 0)
    elif spec.kind == "place":
        vacated = control.region_of([source.labels[spec.slot]])
    placed, area, whole = region.shift(*move), max(1, region.area), source.inside.area
    others = rivals(foreign.labels, foreign.areas / whole, area / whole, set(control.labels))
    left, top, right, bottom = placed.bbox
    is_near = (foreign.boxes[:, :2] <= (right, bottom)) & (foreign.boxes[:, 2:] >= (left, top))
    is_near = is_near.all(1) & (foreign.areas <= area * _LARGER)
    covered = [slot for slot in others if is_near[slot] and (foreign.region(slot) & placed).area]
    erased = Mask.union([vacated, *map(foreign.region, others[:1] + covered)], source.size)
    hole = Mask.union([widen(erased, EDGE), ignored(control), ignored(foreign)], source.size)
    return hole & source.inside, move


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


def paste_on_synthetic(specs: Sequence[SwapSpec], sources: Batch) -> SwappedImages:
    """The object stays where it is. The control is the generated background alone."""
    images, own = as_floats(sources.stacked()), sources.annotations
    generated = torch.stack([_synthetic(s.foreign, i) for s, i in zip(specs, images, strict=True)])
    backgrounds = torch.where(planes([each.inside for each in own], images), generated, images)
    pairs, placed = torch.stack([backgrounds, backgrounds], 1), []
    for spec, image, annotation, pair in zip(specs, images, own, pairs, strict=True):
        placed.append(annotation.with_moved_object(spec.slot, 0, 0))
        paste(image, annotation.region(spec.slot), (0, 0), pair[1])
    possible = [(each.inside - each.region(0)).area > 0 for each in placed]
    return _swapped(pairs, placed, sources, backgrounds, possible)


def _synthetic(seed: bytes, like: Tensor) -> Tensor:
    """The darkest colour, a grey or any colour of the image's range; flat, cloudy or noisy."""
    chance, channels = random.Random(seed), len(like)
    generator = torch.Generator().manual_seed(chance.getrandbits(63))
    cells, amount = chance.choice(_PATTERNS)
    colour = torch.rand(channels, 1, 1, generator=generator)
    colour = chance.choice([0 * colour, colour[:1].expand_as(colour), colour])
    pattern = colour.lerp(torch.rand(channels, cells, cells, generator=generator), amount)
    shares = interpolate(pattern[None].to(like), like.shape[1:], mode="bilinear")[0]
    return like.amin((1, 2), keepdim=True).lerp(like.amax((1, 2), keepdim=True), shares)


def _swapped(
    pairs: Tensor,
    placed: Sequence[Annotation],
    sources: Batch,
    background: Tensor,
    possible: Sequence[bool],
) -> SwappedImages:
    control, foreign = (
        Batch(images, placed, sources.as_list)
        for images in as_type(pairs, sources.images[0].dtype).unbind(1)
    )
    return SwappedImages(control, foreign, background, possible)
