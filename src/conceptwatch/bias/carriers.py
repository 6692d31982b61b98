"""Finds the few concepts that carry an alert's loss, and shows by patching that they do."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from .donors import Swap
from .patching import Patch, Patcher

#: Half of them choose the concepts, and the others measure what those restore.
PATCHED_SWAPS = 16
SEARCHED_LAYERS = 32
#: Concepts are named only if together they restore this share of the loss.
LEAST_RESTORED = 0.5
# A few concepts are tried first, and then some more, in the most promising layers.
_COUNTS, _TRIED_LAYERS = (3, 6), 6
# Enough on the swaps that choose, so that chance seldom takes it under the least on the others.
_ENOUGH = 0.7
_LEAST_SHARE = 0.03


@dataclass(frozen=True)
class Cause:
    """By their channel, each concept's share of the loss. None is named if the cause is spread.

    ``restored`` is what the best few restore together, and ``by_chance`` as many at random.
    """

    layer: str
    shares: Mapping[int, float]
    restored: float
    by_chance: float


def find_cause(patcher: Patcher, swaps: Sequence[Swap]) -> Cause | None:
    """``swaps`` have the largest losses. None if no concept restores anything."""
    choosing, confirming = swaps[::2], swaps[1::2]
    estimates = patcher.estimates(choosing)
    if (chosen := _choose(patcher, choosing, estimates)) is None:
        return None
    layer, channels = chosen
    shares = _shares(patcher, choosing, layer, channels)
    channels = [channel for channel in channels if shares[channel] >= _LEAST_SHARE] or channels
    others = [each for each in range(len(estimates[layer])) if each not in channels]
    drawn = random.Random(layer).sample(others, min(len(channels), len(others)))
    shares = _shares(patcher, confirming, layer, channels)
    [by_chance] = patcher.restored(confirming, [(layer, drawn)]) if drawn else [math.nan]
    restored = sum(shares.values())
    ranked = dict(sorted(shares.items(), key=lambda pair: -pair[1]))
    return Cause(layer, ranked if restored >= LEAST_RESTORED else {}, restored, by_chance)


def _choose(
    patcher: Patcher, swaps: Sequence[Swap], estimates: Mapping[str, Tensor]
) -> Patch | None:
    """The earliest layer that will do. Late concepts only stand for the class."""
    tried: list[tuple[float, Patch]] = []
    for count in _COUNTS:
        best = {}
        for layer, own in estimates.items():
            values, channels = own.topk(min(count, max(1, len(own) // 4)))
            if values[0] > 0:
                best[layer] = float(values.relu().sum()), channels[values > 0].tolist()
        patches = [
            (layer, best[layer][1]) for layer in _promising({k: v[0] for k, v in best.items()})
        ]
        patches = [patch for patch in patches if patch not in (each for _, each in tried)]
        results = (
            list(zip(patcher.restored(swaps, patches), patches, strict=True)) if patches else []
        )
        if enough := [patch for share, patch in results if share >= _ENOUGH]:
            return enough[0]
        tried += results
    return max(
        (each for each in tried if each[0] > 0), key=lambda each: each[0], default=(0, None)
    )[1]


def _promising(estimates: Mapping[str, float]) -> list[str]:
    """The best layer of each stretch of the depth, in their order."""
    layers = list(estimates)
    stretches = (
        layers[len(layers) * n // _TRIED_LAYERS : len(layers) * (n + 1) // _TRIED_LAYERS]
        for n in range(_TRIED_LAYERS)
    )
    return [max(own, key=estimates.__getitem__) for own in stretches if own]


def _shares(
    patcher: Patcher, swaps: Sequence[Swap], layer: str, channels: Sequence[int]
) -> dict[int, float]:
    """What each adds to those before it, in both orders. The shares add up to what all restore."""
    orders = [list(channels), list(channels)[::-1]]
    sets = list({frozenset(order[: n + 1]): None for order in orders for n in range(len(order))})
    values = patcher.restored(swaps, [(layer, sorted(each)) for each in sets])
    restored = dict(zip(sets, values, strict=True)) | {frozenset[int](): 0.0}
    shares = dict.fromkeys(channels, 0.0)
    for order in orders:
        for n, channel in enumerate(order):
            shares[channel] += (
                restored[frozenset(order[: n + 1])] - restored[frozenset(order[:n])]
            ) / 2
    return shares
