"""Which donor images an object meets. The choice depends only on the sample and the seed."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from ..sampling import ObjectId, Sample
from .decision import FEWEST_IMAGES
from .swaps import SwapSpec

DONORS_AN_OBJECT = 4
Item = TypeVar("Item")


class Swap(NamedTuple):
    """One row of the score table: an object, and the two images on which it is scored."""

    object: ObjectId
    spec: SwapSpec

    @property
    def slot(self) -> int:
        """In the labels of those two images."""
        return self.object.slot if self.spec.pasted is None else 0


class Donors:
    def __init__(self, sample: Sample, seed: int) -> None:
        self._sample, self._seed = sample, seed
        self._with_class: dict[int, list[bytes]] = {}
        self._with_others: dict[frozenset[int], list[bytes]] = {}

    def is_everywhere(self, label: int) -> bool:
        """Whether too few images lack the class to give it foreign backgrounds."""
        return len(self._sample.lacking[label]) < FEWEST_IMAGES

    def with_others(self, labels: frozenset[int]) -> list[bytes]:
        """The images that have a class beyond these."""
        if labels not in self._with_others:
            infos = self._sample.info.values()
            self._with_others[labels] = [each.key for each in infos if not each.classes <= labels]
        return self._with_others[labels]

    def background_swaps(self, found: ObjectId) -> list[Swap]:
        """The controls' own objects are of a like size, so little of them needs erasing."""
        sample, area = self._sample, self._sample.area(found)
        others = [each for each in sample.objects[found.label] if each.image != found.image]
        others.sort(key=lambda other: abs(math.log(sample.area(other) / area)))
        alike = others[: max(FEWEST_IMAGES, len(others) // 3)]
        pairs = self._paired((found.image, found.slot), alike, sample.lacking[found.label])
        return [
            Swap(found, SwapSpec(found.image, control.image, foreign, found.slot, control.slot))
            for control, foreign in pairs
        ]

    def neighbour_swaps(
        self, found: ObjectId, neighbour: int, spared: frozenset[int]
    ) -> list[Swap]:
        if neighbour not in self._with_class:
            infos = self._sample.info.values()
            self._with_class[neighbour] = [each.key for each in infos if neighbour in each.classes]
        controls, foreigners = (
            [image for image in images if image != found.image]
            for images in (self._with_class[neighbour], self.with_others(spared | {neighbour}))
        )
        if len(foreigners) < FEWEST_IMAGES:
            foreigners = [image for image in self._sample.info if image != found.image]
        return [
            Swap(found, SwapSpec(found.image, control, foreign, neighbour=neighbour, spared=spared))
            for control, foreign in self._paired((found.image, neighbour), controls, foreigners)
        ]

    def _paired(
        self, name: object, controls: Sequence[Item], foreigners: Sequence[bytes]
    ) -> list[tuple[Item, bytes]]:
        chance = random.Random(repr((self._seed, name)))
        count = min(DONORS_AN_OBJECT, len(controls), len(foreigners))
        drawn = chance.sample(controls, count), chance.sample(foreigners, count)
        return list(zip(*drawn, strict=True))
