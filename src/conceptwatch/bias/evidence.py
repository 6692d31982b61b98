"""What an alert looks like: its largest losses, and what its concepts respond to."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from ..batching import values_on_host
from ..concepts.atlas import REFERENCES, Reference
from ..concepts.crops import crop, look_alikes, shrunk
from ..functional.context import relevance_share
from ..relevance.explainer import Explainer
from ..relevance.trace import Trace
from ..sampling.colours import Colours
from ..tasks import Batch
from .carriers import Cause
from .donors import Swap
from .swap_test import SwapTest
from .swapper import Swapper
from .verdict import Carrier, TestName

_SHOWN_SWAPS = 3


@dataclass(frozen=True)
class Evidence:
    """The original, the control and the foreign image of a swap, and the object on each.

    The images are small, on the host, and coloured for showing. ``names`` says which they were
    made from.
    """

    test: TestName
    images: Sequence[Tensor]
    regions: Sequence[Tensor]
    scores: Sequence[float]
    names: Sequence[str]


@dataclass(frozen=True)
class Response:
    """Where a concept is active, on the ``side`` of the swaps on which it is more so.

    Attributes:
        side: 0 for the controls, 1 for the foreign images.
        heatmaps: one for each swap with the largest losses.
        references: the receptive fields of its most active neurons there.
        same_as: the place of an earlier concept that shows the same.
    """

    side: int
    heatmaps: Sequence[Tensor]
    references: Sequence[Reference] = field(repr=False)
    same_as: int | None


def largest_losses(swapper: Swapper, test: SwapTest) -> list[Swap]:
    """One swap an image. Those that bring a new pair of donors come first."""
    first: dict[bytes, Swap] = {}

    def change(swap: Swap) -> float:
        control, foreign = swapper.scores[swap]
        return foreign - (swapper.originals[swap.object] if test.name == "synthetic" else control)

    # A missed object makes a poor example.
    for swap in sorted(test.swaps, key=lambda s: (not swapper.is_detected(s.object), change(s))):
        first.setdefault(swap.object.image, swap)
    losing = [
        swap for swap in first.values() if change(swap) < change(next(iter(first.values()))) / 2
    ]
    met: set[tuple[int, bytes]] = set()
    varied = []
    for swap in losing:
        if met.isdisjoint(donors := set(enumerate((swap.spec.control, swap.spec.foreign)))):
            met |= donors
            varied.append(swap)
    return list(dict.fromkeys([*varied, *first.values()]))


def examples(swapper: Swapper, test: SwapTest, colours: Colours) -> list[Evidence]:
    swaps, small = largest_losses(swapper, test)[:_SHOWN_SWAPS], {}
    for swap in swaps:
        swapped = swapper.compose([swap.spec])
        batches = swapper.sample.load([swap.object.image]), swapped.control, swapped.foreign
        for side, (one, slot) in enumerate(
            zip(batches, (swap.object.slot, swap.slot, swap.slot), strict=True)
        ):
            small[swap, side, "image"] = shrunk(colours(one.images[0]))
            small[swap, side, "region"] = shrunk(
                one.annotations[0].region(slot).to_tensor(one.device)
            )
    small = values_on_host(small)
    return [
        Evidence(
            test.name,
            [small[swap, side, "image"] for side in range(3)],
            [small[swap, side, "region"] for side in range(3)],
            (swapper.originals[swap.object], *swapper.scores[swap]),
            swapper.names(swap),
        )
        for swap in swaps
    ]


def describe_cause(
    swapper: Swapper, swaps: Sequence[Swap], cause: Cause, explainer: Explainer, colours: Colours
) -> tuple[tuple[Carrier, ...], list[Response]]:
    """``explainer`` has the cause's layer, and keeps its records."""
    swaps, channels = swaps[:REFERENCES], list(cause.shares)
    pairs = [swapper.compose([swap.spec]) for swap in swaps]
    batch = Batch.joined([side for pair in pairs for side in (pair.control, pair.foreign)])

    def work(trace: Trace) -> dict[Any, Tensor]:
        [layer], slots = trace.attribution.layers, [swaps[n // 2].slot for n in trace.places]
        matches = swapper.model.task.find(
            trace.predictions, trace.annotations, slots, trace.probabilities
        )
        relevance, context = (each[layer] for each in trace.scores(matches))
        found: dict[Any, Tensor] = {}
        for match, shares, scores in zip(matches, relevance_share(relevance), context, strict=True):
            found[trace.places[match.image], "scores"] = torch.stack([shares.nan_to_num(), scores])
        for channel in channels:
            for place, image, (activity, heatmap, of_peak) in zip(
                trace.places, trace.images, trace.responses((layer, channel)), strict=True
            ):
                found[place, channel, "activity"], found[place, channel] = activity, shrunk(heatmap)
                found[place, channel, "crop"] = crop(colours(image), of_peak)
        return values_on_host(found)

    found = {key: value for part in explainer.map(work, batch) for key, value in part.items()}
    sides = [range(side, len(batch), 2) for side in (0, 1)]
    return _carriers(cause, found, sides), _responses(swapper, swaps, channels, found, sides)


def _carriers(
    cause: Cause, found: Mapping[Any, Tensor], sides: Sequence[range]
) -> tuple[Carrier, ...]:
    def mean(side: int, row: int, channel: int) -> float:
        own = [found[n, "scores"][row, channel] for n in sides[side] if (n, "scores") in found]
        known = [float(each) for each in own if not each.isnan()]
        return fmean(known) if known else (math.nan if row else 0.0)

    return tuple(
        Carrier(cause.layer, k, mean(0, 0, k) - mean(1, 0, k), mean(0, 1, k), share)
        for k, share in cause.shares.items()
    )


def _responses(
    swapper: Swapper,
    swaps: Sequence[Swap],
    channels: Sequence[int],
    found: Mapping[Any, Tensor],
    sides: Sequence[range],
) -> list[Response]:
    def activity(channel: int, side: int) -> float:
        return sum(float(found[place, channel, "activity"]) for place in sides[side])

    active = {k: int(activity(k, 1) > activity(k, 0)) for k in channels}
    heatmaps = {k: [found[place, k] for place in sides[active[k]]] for k in channels}
    alike: dict[int, int] = {}
    for side in (0, 1):
        own = (k for k in channels if active[k] == side)
        alike |= look_alikes(
            {k: torch.cat([each.view(1, -1) for each in heatmaps[k]], 1) for k in own}
        )
    return [
        Response(
            active[k],
            heatmaps[k],
            [
                (found[place, k, "crop"], swapper.names(swap)[1 + active[k]])
                for place, swap in zip(sides[active[k]], swaps, strict=True)
                if found[place, k].any()
            ],
            channels.index(alike[k]) if k in alike else None,
        )
        for k in channels
    ]
