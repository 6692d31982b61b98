"""What a treatment could cost a class: its score in its usual surroundings, and false positives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean, median
from typing import NamedTuple

import torch
from torch import Tensor

from ..bias.swapper import Swapper

_OBJECTS = _IMAGES = 60


class Figures(NamedTuple):
    """``false_positives`` is the share of the images that lack the class in which it is found."""

    reliance: float = math.nan
    score: float = math.nan
    false_positives: float = math.nan


def measure_costs(swapper: Swapper, labels: Sequence[int]) -> dict[int, Figures]:
    """On untouched validation images. The reliance is left open."""
    sample, model = swapper.sample, swapper.model
    labels = [label for label in labels if label in sample.objects]
    objects = {label: sample.objects[label][:_OBJECTS] for label in labels}
    swapper.score_originals({o for own in objects.values() for o in own} - swapper.originals.keys())
    areas = [median(map(sample.area, objects[label])) for label in labels]

    def work(keys: list[bytes]) -> Tensor:
        predictions = model.predict(sample.load(keys), exact=False)
        return torch.stack(
            [model.task.finds(p, labels, areas, swapper.probabilities) for p in predictions]
        )

    keys = sorted({key for label in labels for key in sample.lacking[label][:_IMAGES]})
    batches = swapper.batches(keys, lambda key: key, 1)
    rows = swapper.map(work, batches, "Counting false positives")
    found = dict(zip((key for own in batches for key in own), rows, strict=True))
    return {
        label: Figures(
            score=fmean(swapper.originals[each] for each in objects[label]),
            false_positives=fmean(
                [found[key][place] for key in sample.lacking[label][:_IMAGES]] or [math.nan]
            ),
        )
        for place, label in enumerate(labels)
    }
