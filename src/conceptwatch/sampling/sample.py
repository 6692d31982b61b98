"""The images and objects that one measurement uses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from ..distributed import Ranks
from ..tasks import Annotation, Batch
from ..tasks.rle import Size
from .store import ImageStore

Item = TypeVar("Item")


class ObjectId(NamedTuple):
    """A labelled object. A class's second object in an image sorts after every image's first."""

    occurrence: int
    image: bytes
    slot: int
    label: int


@dataclass(frozen=True, eq=False)
class ImageInfo:
    """What planning needs to know of an image. ``areas`` are its objects' shares of it."""

    key: bytes
    size: Size
    labels: tuple[int, ...]
    areas: np.ndarray
    has_outlines: bool

    @classmethod
    def of(cls, key: bytes, annotation: Annotation) -> ImageInfo:
        areas = annotation.areas / max(1, annotation.inside.area)
        return cls(key, annotation.size, annotation.labels, areas, any(annotation.outlines))

    @cached_property
    def classes(self) -> frozenset[int]:
        return frozenset(self.labels)


@dataclass(frozen=True, eq=False)
class Sample:
    """The same on every rank. Images go by their key, and all lists are in the keys' order.

    Attributes:
        objects: for each class, its first objects.
        lacking: for each class, the first images that lack it.
        images: the first images, whatever they show.
        info: of every image in these three.
    """

    objects: Mapping[int, Sequence[ObjectId]]
    lacking: Mapping[int, Sequence[bytes]]
    images: Sequence[bytes]
    info: Mapping[bytes, ImageInfo]
    store: ImageStore
    device: torch.device
    ranks: Ranks

    def load(self, keys: Sequence[bytes]) -> Batch:
        return self.store.load(keys, self.device)

    def first_objects(self, count: int) -> list[ObjectId]:
        """The first ``count`` objects of each class."""
        return [each for own in self.objects.values() for each in own[:count]]

    def area(self, found: ObjectId) -> float:
        return float(self.info[found.image].areas[found.slot])

    def narrowed(self, count: int) -> Sample:
        """What a sampler of ``count`` objects a class would have chosen."""
        objects = {label: own[:count] for label, own in self.objects.items()}
        lacking = {label: own[:count] for label, own in self.lacking.items()}
        keys = {each.image for own in objects.values() for each in own}
        keys = keys.union(self.images[:count], *lacking.values())
        info = {key: self.info[key] for key in sorted(keys)}
        return replace(
            self, objects=objects, lacking=lacking, images=self.images[:count], info=info
        )


def by_image(objects: Iterable[ObjectId]) -> dict[bytes, list[ObjectId]]:
    return group_by(objects, lambda each: each.image)


def group_by(items: Iterable[Item], key: Callable[[Item], Hashable]) -> dict:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)
