"""Swaps that leave an object in its image, and replace a neighbour or its rim."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..tasks import Annotation, Batch, Mask
from .neighbours import NEARBY
from .pixels import as_floats, as_type, planes, resize_onto, texture_from
from .swaps import EDGE, RIMS, SwappedImages, SwapSpec, ignored, widen


def replace_regions(
    specs: Sequence[SwapSpec], sources: Batch, controls: Batch, foreigners: Batch
) -> SwappedImages:
    """Fill a hole in the source: with the same thing from the control, and with other things."""
    images, own = as_floats(sources.stacked()), sources.annotations
    triples = zip(specs, own, controls.annotations, foreigners.annotations, strict=True)
    plan = _plan_rim if specs[0].kind in RIMS else _plan_neighbour
    plans = [
        plan(spec, source, control.resized_to(source), foreign.resized_to(source))
        for spec, source, control, foreign in triples
    ]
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


def _plan_neighbour(
    spec: SwapSpec, source: Annotation, control: Annotation, foreign: Annotation
) -> tuple[Mask, Mask, Mask]:
    """The hole, and each donor's pixels that may fill it. Spared classes are in none of them."""
    hole, alike = (
        each.region_of([spec.neighbour]) - each.region_of(spec.spared) for each in (source, control)
    )
    taken = widen(foreign.region_of({spec.neighbour, *spec.spared}), EDGE)
    return hole, alike, foreign.inside - ignored(foreign) - taken


def _plan_rim(
    spec: SwapSpec, source: Annotation, control: Annotation, foreign: Annotation
) -> tuple[Mask, Mask, Mask]:
    """The object's rim, and those of the control's object and of a foreign one."""
    label = source.labels[spec.slot]

    def rim(annotation: Annotation, slot: int) -> Mask:
        region = annotation.region(slot)
        around = (widen(region, NEARBY) & annotation.inside) - region
        return around - annotation.region_of([label]) - ignored(annotation)

    elsewhere = (
        foreign.inside - ignored(foreign) if spec.rival is None else rim(foreign, spec.rival)
    )
    return rim(source, spec.slot), rim(control, spec.replaced), elsewhere
