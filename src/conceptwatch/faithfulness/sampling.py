"""Measures curves at few points, most of them where the curves are steep."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

DEFAULT_STEPS = 16


@dataclass(frozen=True)
class Curve:
    """The ``owner``'s logit as concepts are flipped, or inserted, in the order of a ranking."""

    owner: int
    attribution: Tensor
    inserts: bool


def sampled_curves(
    logits: Callable[[Sequence[int], Tensor], Tensor],
    curves: Sequence[Curve],
    wholes: Sequence[float],
    steps: int | None,
) -> Tensor:
    """curves × (channels + 1): the logit after each number of concepts, straight between samples.

    ``logits`` takes each variant's owner, and variants × channels, true for the concepts that are
    kept. It is called once a round. ``wholes`` has each owner's logit with all concepts, and
    ``steps`` is the number of samples between a curve's ends.
    """
    places = [each.attribution.argsort(descending=True, stable=True).argsort() for each in curves]
    channels = len(places[0])
    budget = channels - 1 if steps is None else min(steps, channels - 1)
    known = [{channels * curve.inserts: wholes[curve.owner]} for curve in curves]
    # With nothing kept, all of an owner's curves meet. That point goes with the first round.
    owners = sorted({curve.owner for curve in curves})
    wanted = [(n, count) for n in range(len(curves)) for count in _first_counts(channels, budget)]
    while owners or wanted:
        kept = [(places[n] < count) == curves[n].inserts for n, count in wanted]
        kept += [torch.zeros(channels, dtype=torch.bool)] * len(owners)
        values = logits([curves[n].owner for n, _ in wanted] + owners, torch.stack(kept)).tolist()
        for (number, count), logit in zip(wanted, values, strict=False):
            known[number][count] = logit
        empty = dict(zip(owners, values[len(wanted) :], strict=True))
        for curve, points in zip(curves, known, strict=True):
            if owners:
                points[0 if curve.inserts else channels] = empty[curve.owner]
        owners = []
        wanted = [(n, count) for n, own in enumerate(known) for count in _next_counts(own, budget)]
    filled = [np.interp(np.arange(channels + 1), *np.array(sorted(p.items())).T) for p in known]
    return torch.from_numpy(np.stack(filled)).float()


def _first_counts(channels: int, budget: int) -> list[int]:
    if budget == channels - 1:
        return list(range(1, channels))
    # A good ranking does most at the start.
    first = (budget + 1) // 2
    counts = (round(channels * (i / (first + 1)) ** 1.5) for i in range(1, first + 1))
    return sorted({min(max(count, 1), channels - 1) for count in counts})


def _next_counts(points: dict[int, float], budget: int) -> list[int]:
    left = budget + 2 - len(points)
    # Halve the steps that leave the most area in doubt.
    gaps = [(a, b) for a, b in pairwise(sorted(points)) if b - a > 1]
    gaps.sort(key=lambda gap: -(gap[1] - gap[0]) * (abs(points[gap[1]] - points[gap[0]]) + 1e-12))
    return [(a + b) // 2 for a, b in gaps[: min(left, max(1, budget // 4))]]
