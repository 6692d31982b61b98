"""The images and objects that one measurement uses."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import median
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from ..distributed import Ranks
from ..tasks import Annotation, Batch
from ..tasks.rle import Bounds, Size
from .appearance import thumbnails, unpadded_bounds
from .store import ImageStore

Item = TypeVar("Item")
#: As a share of its image.
LARGEST_OBJECT = 0.4


class ObjectId(NamedTuple):
    """A labelled object. A class's second object in an image sorts after every image's first."""

    occurrence: int
    image: bytes
    slot: int
    label: int

    def seed(self, draw: int) -> int:
        """The same in whatever batch, and on whatever rank, the object is."""
        return (int.from_bytes(self.image[:6], "big") + 2 * self.slot + draw) % 2**63


@dataclass(frozen=True, eq=False)
class ImageInfo:
    """What planning needs to know of an image.

    Attributes:
        areas: its objects' shares of it.
        centres: objects × 2, as shares of its width and height.
        group: what the user's ``groups`` said of it.
        name: its file name or id, or else where it came in the data loader.
        unpadded: the part that is not padding. This and the thumbnail are set once it is kept.
    """

    key: bytes
    size: Size
    labels: tuple[int, ...]
    areas: np.ndarray
    centres: np.ndarray
    loader: int = 0
    group: str | None = None
    name: str = ""
    unpadded: Bounds = (0, 0, 0, 0)
    thumbnail: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.float32))

    @classmethod
    def of(
        cls,
        key: bytes,
        annotation: Annotation,
        loader: int = 0,
        group: str | None = None,
        name: str = "",
    ) -> ImageInfo:
        areas = annotation.areas / max(1, annotation.inside.area)
        centres = annotation.boxes.reshape(-1, 2, 2).mean(1) / annotation.size[::-1]
        return cls(key, annotation.size, annotation.labels, areas, centres, loader, group, name)

    @cached_property
    def classes(self) -> frozenset[int]:
        return frozenset(self.labels)


def picture_bounds(batch: Batch) -> list[Bounds]:
    """Each image without its padding, by its pixel mask if it has one."""
    pairs = zip(batch.annotations, unpadded_bounds([*batch.images]), strict=True)
    return [own.inside.bbox if own.has_pixel_mask else found for own, found in pairs]


def with_appearance(info: Sequence[ImageInfo], batch: Batch) -> list[ImageInfo]:
    bounds = picture_bounds(batch)
    triples = zip(info, bounds, thumbnails([*batch.images], bounds), strict=True)
    return [replace(each, unpadded=own, thumbnail=small) for each, own, small in triples]


@dataclass(frozen=True, eq=False)
class Sample:
    """The same on every rank. Images go by their key, and all lists are in the keys' order.

    Attributes:
        objects: for each class, its first objects.
        lacking: for each class, the first images that lack it.
        images: the first images, whatever they show.
        info: of every image in these three.
        parts: with several data loaders, each one's own sample.
    """

    objects: Mapping[int, Sequence[ObjectId]]
    lacking: Mapping[int, Sequence[bytes]]
    images: Sequence[bytes]
    info: Mapping[bytes, ImageInfo]
    store: ImageStore
    device: torch.device
    ranks: Ranks
    parts: Sequence[Sample] = ()

    @classmethod
    def pooled(cls, parts: Sequence[Sample]) -> Sample:
        if len(parts) == 1:
            return parts[0]
        labels = sorted({label for part in parts for label in part.objects})
        return replace(
            parts[0],
            objects={k: sorted(o for p in parts for o in p.objects.get(k, ())) for k in labels},
            lacking={k: sorted(i for p in parts for i in p.lacking.get(k, ())) for k in labels},
            images=sorted(key for part in parts for key in part.images),
            info={key: info for part in parts for key, info in part.info.items()},
            parts=parts,
        )

    def with_backgrounds(self, backgrounds: Sequence[ImageInfo], labels: Iterable[int]) -> Sample:
        """With further images that lack these classes. They must be in the store."""
        added = {each.key: each for each in backgrounds}
        lacking = {label: sorted({*self.lacking[label], *added}) for label in labels}
        return replace(self, lacking={**self.lacking, **lacking}, info={**self.info, **added})

    def load(self, keys: Sequence[bytes]) -> Batch:
        return self.store.load(keys, self.device)

    def batches(
        self, items: Iterable[Item], image_of: Callable[[Item], bytes], most: Callable[[Size], int]
    ) -> list[list[Item]]:
        """Items whose images have one size, in batches that do not depend on the ranks."""
        batches = []
        for size, own in group_by(items, lambda item: self.info[image_of(item)].size).items():
            count = math.ceil(len(own) / max(1, most(size)))
            batches += [
                own[len(own) * n // count : len(own) * (n + 1) // count] for n in range(count)
            ]
        return batches

    def first_objects(self, count: int) -> list[ObjectId]:
        """The first ``count`` objects of each class."""
        return [each for own in self.objects.values() for each in own[:count]]

    def area(self, found: ObjectId) -> float:
        return float(self.info[found.image].areas[found.slot])

    def is_large(self, label: int) -> bool:
        """Whether the class is a setting, such as a road, and not an object in one."""
        return median(map(self.area, self.objects[label])) > LARGEST_OBJECT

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
