"""What lies behind an alert: the class that it leans on, its concepts, and examples."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..concepts.atlas import concept_maps
from ..functional.context import relevance_share
from ..relevance.explainer import Explainer, Trace
from ..tasks import Batch, Mask, Match
from .decision import FIRST_ROUND
from .donors import Swap
from .neighbours import surroundings
from .pasting import plan_paste
from .pixels import as_floats, as_type, planes
from .swap_test import SwapTest
from .swapper import Swapper
from .swaps import EDGE, RIMS, widen
from .verdict import Carrier, TestName

_EXPLAINED_SWAPS = 6
_SHOWN_SWAPS = 3
_CARRIERS = 3
# How much more often, or how much nearer, a class has to be on the controls to be a suspect.
_SUSPICIOUS = 0.15


@dataclass(frozen=True)
class Evidence:
    """The original, the control and the foreign image of a swap, and the object on each.

    ``heatmaps`` has one map for each carrier, on the control.
    """

    test: TestName
    images: Sequence[Tensor]
    regions: Sequence[Mask]
    scores: Sequence[float]
    heatmaps: Sequence[Tensor]


def leaned_on(swapper: Swapper, test: SwapTest) -> int | None:
    """The class whose pixels alone, taken from the control, cost at least half of the loss."""
    if test.name in ("neighbour", *RIMS):
        return test.neighbour
    swaps = test.swaps[:FIRST_ROUND]
    control, foreign = map(sum, zip(*(swapper.scores[swap] for swap in swaps), strict=True))
    left = {label: _score_without(swapper, swaps, label) for label in _suspects(swapper, swaps)}
    guilty = [label for label in left if control - left[label] >= (control - foreign) / 2 > 0]
    return min(guilty, key=left.__getitem__, default=None)


def _suspects(swapper: Swapper, swaps: Sequence[Swap]) -> list[int]:
    """The two classes that are most clearly oftener, or nearer, on the controls."""

    def shares(swap: Swap) -> list[dict[int, float]]:
        keys = swap.spec.source, swap.spec.control, swap.spec.foreign
        source, *donors = map(swapper.annotation, keys)
        hole, move = plan_paste(swap.spec, source, *donors)
        region = source.region(swap.object.slot).shift(*move)
        return [surroundings(donor.resized_to(source), region, hole) for donor in donors]

    oftener: Counter[int] = Counter()
    nearer: dict[int, float] = {}
    for sides in swapper.sample.ranks.map(shares, swaps, "Looking for companions"):
        for sign, own in zip((1, -1), sides, strict=True):
            for label in own.keys() - {swaps[0].object.label}:
                oftener[label] += sign
                nearer[label] = nearer.get(label, 0) + sign * own[label]
    gaps = {label: max(oftener[label], nearer[label]) / len(swaps) for label in sorted(nearer)}
    return [k for k in sorted(gaps, key=lambda k: -gaps[k])[:2] if gaps[k] >= _SUSPICIOUS]


def _score_without(swapper: Swapper, swaps: Sequence[Swap], label: int) -> float:
    """The sum of the controls' scores, with the foreign background in place of one class."""

    def work(own: list[Swap]) -> Tensor:
        swapped = swapper.compose([swap.spec for swap in own])
        images, holes = swapped.control.stacked(), []
        for swap, placed in zip(own, swapped.control.annotations, strict=True):
            donor = swapper.annotation(swap.spec.control).resized_to(placed)
            holes.append(widen(donor.region_of([label]), EDGE) - placed.region(0))
        pixels = torch.where(planes(holes, images), swapped.background, as_floats(images))
        changed = replace(swapped.control, images=as_type(pixels, images.dtype))
        return swapper.score(changed, [[0]] * len(own), swapped.possible)

    batches = swapper.batches(swaps, lambda swap: swap.spec.source, 2)
    return float(sum(swapper.map(work, batches, "Removing companions")))


def predicted_instead(swapper: Swapper, test: SwapTest) -> int | None:
    """What the model most often sees on the foreign images of the largest losses, if anything."""

    def work(own: list[Swap]) -> Tensor:
        foreign, task = swapper.compose([swap.spec for swap in own]).foreign, swapper.model.task
        rows = zip(swapper.model.predict(foreign, False), foreign.annotations, own, strict=True)
        labels = [
            task.predicted_label(p, a, swap.slot, swapper.probabilities) for p, a, swap in rows
        ]
        return torch.tensor([-1 if label is None else label for label in labels])

    swaps = _largest_losses(swapper, test)[:_EXPLAINED_SWAPS]
    batches = swapper.batches(swaps, lambda swap: swap.spec.source, 2)
    [(label, _)] = Counter(swapper.map(work, batches, "Reading predictions")).most_common(1)
    return None if label < 0 else int(label)


def carriers(swapper: Swapper, test: SwapTest, explainer: Explainer) -> tuple[Carrier, ...]:
    """The concepts on the background whose share of the relevance falls most under the swap."""

    def compare(swap: Swap) -> dict[str, Tensor]:
        swapped = swapper.compose([swap.spec])
        trace, match = _explained(swapper, explainer, swapped.control, swap)
        if match is None:
            return {}
        relevance, context = trace.scores([match])
        falls = {name: relevance_share(rows[0]).nan_to_num() for name, rows in relevance.items()}
        del trace  # Two at once would double the peak of memory.
        trace, match = _explained(swapper, explainer, swapped.foreign, swap)
        for name, after in ({} if match is None else trace.relevance(match)).items():
            falls[name] = falls[name] - relevance_share(after).nan_to_num()
        return {name: torch.stack([falls[name], context[name][0]]).cpu() for name in falls}

    swaps = _largest_losses(swapper, test)[:_EXPLAINED_SWAPS]
    compared = list(filter(None, swapper.sample.ranks.map(compare, swaps, "Explaining swaps")))
    found = []
    for layer in compared[0] if compared else ():
        falls, contexts = torch.stack([each[layer] for each in compared]).nanmean(0).tolist()
        for index, (fall, context) in enumerate(zip(falls, contexts, strict=True)):
            if fall > 0 and context > 0.5:
                found.append(Carrier(layer, index, fall, context))
    return tuple(sorted(found, key=lambda each: -each.fall * each.context)[:_CARRIERS])


def examples(
    swapper: Swapper, test: SwapTest, explainer: Explainer | None, concepts: Sequence[Carrier]
) -> list[Evidence]:
    """The swaps with the largest losses."""
    shown = []
    for swap in _largest_losses(swapper, test)[:_SHOWN_SWAPS]:
        swapped = swapper.compose([swap.spec])
        batches = swapper.sample.load([swap.object.image]), swapped.control, swapped.foreign
        slots = swap.object.slot, swap.slot, swap.slot
        heatmaps = []
        if explainer is not None and concepts:
            trace, match = _explained(swapper, explainer, swapped.control, swap)
            wanted = [(each.layer, each.index) for each in concepts]
            maps = {} if match is None else concept_maps(trace, match, wanted)
            heatmaps = [maps[concept] for concept in wanted if concept in maps]
            del trace
        images = [one.images[0] for one in batches]
        regions = [b.annotations[0].region(slot) for b, slot in zip(batches, slots, strict=True)]
        scores = swapper.originals[swap.object], *swapper.scores[swap]
        shown.append(Evidence(test.name, images, regions, scores, heatmaps))
    return shown


def _largest_losses(swapper: Swapper, test: SwapTest) -> list[Swap]:
    """One swap an image."""
    first: dict[bytes, Swap] = {}

    def change(swap: Swap) -> float:
        control, foreign = swapper.scores[swap]
        return foreign - (swapper.originals[swap.object] if test.name == "synthetic" else control)

    # A missed object makes a poor example.
    for swap in sorted(test.swaps, key=lambda s: (not swapper.is_detected(s.object), change(s))):
        first.setdefault(swap.object.image, swap)
    return list(first.values())


def _explained(
    swapper: Swapper, explainer: Explainer, one: Batch, swap: Swap
) -> tuple[Trace, Match | None]:
    trace, task = explainer.trace(one), swapper.model.task
    return trace, task.find(trace.prediction, trace.annotation, swap.slot, swapper.probabilities)
