"""Which donor images an object meets. The choice depends only on the sample and the seed."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from ..sampling import ObjectId, Sample, by_image
from .decision import FEWEST_IMAGES
from .swaps import RIMS, Kind, SwapSpec, rivals

DONORS_AN_OBJECT = 4
# With fewer objects, each meets twice as many, as most of the noise lies in the single swaps.
_FEW_OBJECTS = 80
# As a share of the image. Further off, the nearest control gains nothing, and is always the same.
_NEAR = 0.1


class Swap(NamedTuple):
    """One row of the score table: an object, and the two images on which it is scored."""

    object: ObjectId
    spec: SwapSpec

    @property
    def slot(self) -> int:
        """In the labels of those two images."""
        return self.object.slot if self.spec.kind in ("neighbour", *RIMS) else 0


def swap_onto(found: ObjectId, control: ObjectId, foreign: bytes, kind: Kind) -> Swap:
    spec = SwapSpec(kind, found.image, control.image, foreign, found.slot, control.slot)
    return Swap(found, spec)


class Donors:
    def __init__(self, sample: Sample, seed: int) -> None:
        self._sample, self._seed = sample, seed
        self._with_class, self.with_others = cache(self._images_with), cache(self._images_beyond)
        self._shuffled, self._table = cache(self._shuffle), cache(self._tabulate)

    def is_everywhere(self, label: int) -> bool:
        """Whether too few images lack the class to give it foreign backgrounds."""
        return len(self._sample.lacking[label]) < FEWEST_IMAGES

    def object_swaps(self, found: ObjectId, kind: Kind = "background") -> list[Swap]:
        """A control's own object is of a like size, so that little needs erasing.

        It also lies near the foreign image's object, so that the pasted one meets what was
        around both.
        """
        objects, area = self._sample.objects[found.label], self._sample.area(found)
        places, areas, centres = self._table(found.label)
        by_size = np.abs(np.log(areas / area)).argsort(kind="stable")
        others = [place for place in by_size.tolist() if objects[place].image != found.image]
        alike, swaps = others[: max(FEWEST_IMAGES, len(others) // 2)], []
        self._chance(found).shuffle(alike)
        for foreign in self._foreigners(found.label, places[found])[: len(alike)]:
            info, usual = self._sample.info[foreign], self._sample.info[found.image].classes
            nearest = 0
            for slot in rivals(info.labels, info.areas, area, usual)[:1]:
                distances = np.linalg.norm(centres[alike] - info.centres[slot], axis=1)
                nearest = int(distances.argmin()) if distances.min() < _NEAR else 0
            swaps.append(swap_onto(found, objects[alike.pop(nearest)], foreign, kind))
        return list(map(self._with_rival, swaps)) if kind in RIMS else swaps

    def _with_rival(self, swap: Swap) -> Swap:
        control, foreign = (self._sample.info[k] for k in (swap.spec.control, swap.spec.foreign))
        area = self._sample.area(swap.object)
        others = rivals(foreign.labels, foreign.areas, area, set(control.labels))
        return Swap(swap.object, replace(swap.spec, rival=int(others[0]))) if others else swap

    def phantom_swaps(self, found: ObjectId) -> list[Swap]:
        foreigners = self._foreigners(found.label, self._table(found.label)[0][found])
        return [swap_onto(found, found, foreign, "phantom") for foreign in foreigners[:1]]

    def place_swaps(self, found: ObjectId) -> list[Swap]:
        others = [each for each in self._sample.objects[found.label] if each.image != found.image]
        donors = self._chance(found).sample(others, min(DONORS_AN_OBJECT, len(others)))
        return [swap_onto(found, donor, donor.image, "place") for donor in donors]

    def synthetic_swaps(self, found: ObjectId) -> list[Swap]:
        chance = self._chance(found)
        seeds = [chance.randbytes(8) for _ in range(2 * DONORS_AN_OBJECT)]
        return [swap_onto(found, found, seed, "synthetic") for seed in seeds]

    def neighbour_swaps(
        self, found: ObjectId, neighbour: int, spared: frozenset[int]
    ) -> list[Swap]:
        controls, foreigners = (
            [image for image in images if image != found.image]
            for images in (self._with_class(neighbour), self.with_others(spared | {neighbour}))
        )
        if len(foreigners) < FEWEST_IMAGES:
            foreigners = [image for image in self._sample.info if image != found.image]
        chance = self._chance((found.image, neighbour))
        count = min(DONORS_AN_OBJECT, len(controls), len(foreigners))
        pairs = zip(chance.sample(controls, count), chance.sample(foreigners, count), strict=True)
        return [
            Swap(found, SwapSpec("neighbour", found.image, *pair, 0, 0, neighbour, spared))
            for pair in pairs
        ]

    def least_alike(self, label: int) -> tuple[list[ObjectId], list[bytes]]:
        """The controls and the foreign images, those least like any image of the class first."""
        controls = [own[0] for own in by_image(self._sample.objects[label]).values()]
        foreigners = list(self._sample.lacking[label])
        keys = [each.image for each in controls] + foreigners
        looks = torch.from_numpy(np.stack([self._sample.info[key].thumbnail for key in keys]))
        looks = looks.flatten(1).double()
        distances = torch.cdist(looks, looks[: len(controls)]).fill_diagonal_(torch.inf).amin(1)
        unlikeness = dict(zip(keys, distances.float().tolist(), strict=True))
        return (
            sorted(controls, key=lambda each: -unlikeness[each.image]),
            sorted(foreigners, key=lambda key: -unlikeness[key]),
        )

    def _foreigners(self, label: int, place: int) -> Sequence[bytes]:
        """They take turns, so that few swaps meet many backgrounds."""
        images = self._shuffled(label)
        if not images:
            return []
        step = max(1, len(images) // DONORS_AN_OBJECT)
        offsets = [turn * step for turn in range(DONORS_AN_OBJECT)]
        if len(self._sample.objects[label]) < _FEW_OBJECTS:
            offsets += [offset + step // 2 for offset in offsets]
        return list(dict.fromkeys(images[(place + offset) % len(images)] for offset in offsets))

    def _chance(self, name: object) -> random.Random:
        return random.Random(repr((self._seed, name)))

    def _shuffle(self, label: int) -> list[bytes]:
        images = self._sample.lacking[label]
        return self._chance(label).sample(images, len(images))

    def _tabulate(self, label: int) -> tuple[dict[ObjectId, int], np.ndarray, np.ndarray]:
        """Each object's place in its class, and their areas and centres."""
        objects, info = self._sample.objects[label], self._sample.info
        return (
            {each: place for place, each in enumerate(objects)},
            np.array([self._sample.area(each) for each in objects]),
            np.array([info[each.image].centres[each.slot] for each in objects]),
        )

    def _images_with(self, label: int) -> list[bytes]:
        return [each.key for each in self._sample.info.values() if label in each.classes]

    def _images_beyond(self, labels: frozenset[int]) -> list[bytes]:
        """The images that have a class beyond these."""
        return [each.key for each in self._sample.info.values() if not each.classes <= labels]
