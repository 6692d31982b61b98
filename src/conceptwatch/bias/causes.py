"""What lies behind an alert: the class that it leans on, and the one that is seen instead."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .decision import FIRST_ROUND
from .donors import Swap
from .evidence import largest_losses
from .neighbours import surroundings
from .pasting import plan_paste
from .pixels import as_floats, as_type, planes
from .swap_test import SwapTest
from .swapper import Swapper
from .swaps import EDGE, RIMS, widen

_READ_SWAPS = 6
# How much more often, or how much nearer, a class has to be on the controls to be a suspect.
_SUSPICIOUS = 0.15


def leaned_on(swapper: Swapper, test: SwapTest) -> int | None:
    """The class whose pixels alone, taken from the control, cost at least half of the loss."""
    if test.name in ("neighbour", "place", *RIMS):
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
        return torch.stack(
            [task.predicted_label(p, a, s.slot, swapper.probabilities) for p, a, s in rows]
        )

    swaps = largest_losses(swapper, test)[:_READ_SWAPS]
    batches = swapper.batches(swaps, lambda swap: swap.spec.source, 2)
    [(label, _)] = Counter(swapper.map(work, batches, "Reading predictions")).most_common(1)
    return None if label < 0 else int(label)
