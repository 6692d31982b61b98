"""Images and their labels, in the one form that the rest of the package uses."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..functional.regions import pixel_bounds
from .rle import Bounds, Mask, Size


@dataclass(frozen=True, eq=False)
class Annotation:
    """One image's labelled objects, on the host. An object's place in ``labels`` is its slot.

    Attributes:
        inside: the pixels that are not padding.
        valid: those of them that are not ignored.
        frame: the height and width that normalised boxes refer to.
        has_pixel_mask: whether the batch marked the padding, which the model is then told too.
        labels: each object's class.
        boxes: objects × 4, xyxy in pixels.
        outlines: each object's mask, or None where it has only a box.
        multilabel: whether each class is a yes or no of its own.
        roi: the weights of ``Segmentation(roi=...)``.
        unknown_values: those of its mask that were ignored as the model has no such class.
    """

    inside: Mask
    valid: Mask
    frame: Size
    has_pixel_mask: bool = False
    labels: tuple[int, ...] = ()
    boxes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4), np.float32))
    outlines: tuple[Mask | None, ...] = ()
    multilabel: bool = False
    roi: Tensor | None = None
    unknown_values: tuple[int, ...] = ()

    @property
    def size(self) -> Size:
        return self.inside.size

    @cached_property
    def _bounds(self) -> np.ndarray:
        return pixel_bounds(torch.from_numpy(self.boxes), self.size).numpy()

    @cached_property
    def areas(self) -> np.ndarray:
        """Each object's pixels."""
        in_boxes = (self._bounds[:, 2:] - self._bounds[:, :2]).prod(1)
        pairs = zip(self.outlines, in_boxes, strict=True)
        return np.array([area if outline is None else outline.area for outline, area in pairs], int)

    def region(self, slot: int) -> Mask:
        """The object's outline, or else its box."""
        outline = self.outlines[slot]
        if outline is not None:
            return outline
        box = Mask.from_bounds(self._bounds[slot].tolist(), self.size)
        return box & self.inside if self.has_pixel_mask else box

    def region_of(self, labels: Collection[int]) -> Mask:
        """All objects of these classes."""
        slots = (slot for slot, label in enumerate(self.labels) if label in labels)
        return Mask.union(map(self.region, slots), self.size)

    def with_moved_object(self, slot: int, down: int, right: int) -> Annotation:
        """The labels of an image that shows this object alone, at another place."""
        return replace(
            self,
            valid=self.inside,
            labels=(self.labels[slot],),
            boxes=self.boxes[slot : slot + 1] + np.array([right, down] * 2, np.float32),
            outlines=(self.region(slot).shift(down, right),),
        )

    def with_outline(self, slot: int, outline: Mask) -> Annotation:
        return replace(self, outlines=(*self.outlines[:slot], outline, *self.outlines[slot + 1 :]))

    def within(self, bounds: Bounds) -> Annotation:
        """With all else as padding."""
        if bounds == self.inside.bbox:
            return self
        inside = Mask.from_bounds(bounds, self.size)
        outlines = tuple(each and each & inside for each in self.outlines)
        return replace(self, inside=inside, valid=self.valid & inside, outlines=outlines)

    def flipped(self, vertical: bool, horizontal: bool) -> Annotation:
        corners = self.boxes.reshape(-1, 2, 2)
        corners = np.where((horizontal, vertical), self.size[::-1] - corners[:, ::-1], corners)
        return replace(
            self,
            inside=self.inside.flip(vertical, horizontal),
            valid=self.valid.flip(vertical, horizontal),
            boxes=corners.reshape(-1, 4).astype(np.float32),
            outlines=tuple(each and each.flip(vertical, horizontal) for each in self.outlines),
        )

    def resized_to(self, other: Annotation) -> Annotation:
        """The unpadded part stretched over that of ``other``."""
        source, goal = self.inside.bbox, other.inside.bbox
        if (self.size, source) == (other.size, goal):
            return self
        scale = np.subtract(goal[2:], goal[:2]) / np.subtract(source[2:], source[:2])
        corners = (self.boxes.reshape(-1, 2) - source[:2]) * scale + goal[:2]
        return replace(
            other,
            valid=self.valid.resize(source, goal, other.size),
            labels=self.labels,
            multilabel=self.multilabel,
            boxes=corners.reshape(-1, 4).astype(np.float32),
            outlines=tuple(
                each and each.resize(source, goal, other.size) for each in self.outlines
            ),
        )


@dataclass(frozen=True, eq=False)
class Batch:
    """Images with their annotations. Indexing and iterating give smaller batches.

    Attributes:
        images: N × channels × height × width, or a list of images whose sizes may differ.
        annotations: one for each image.
        as_list: whether the model takes a list of images.
        targets: each image's labels as the user gave them, until ``Task.annotate`` has read them.
    """

    images: Tensor | Sequence[Tensor]
    annotations: Sequence[Annotation]
    as_list: bool = False
    targets: Sequence[Any] | None = None

    @classmethod
    def joined(cls, parts: Sequence[Batch]) -> Batch:
        """For batches whose targets were read."""
        images = [image for part in parts for image in part.images]
        annotations = [annotation for part in parts for annotation in part.annotations]
        return cls(images, annotations, any(part.as_list for part in parts))

    def __len__(self) -> int:
        return len(self.annotations)

    def __getitem__(self, places: int | slice) -> Batch:
        part = slice(places, places + 1) if isinstance(places, int) else places
        targets = None if self.targets is None else self.targets[part]
        return Batch(self.images[part], self.annotations[part], self.as_list, targets)

    def __iter__(self) -> Iterator[Batch]:
        return (self[place] for place in range(len(self)))

    def take(self, places: Collection[int]) -> Batch:
        images, annotations = (
            [self.images[n] for n in places],
            [self.annotations[n] for n in places],
        )
        targets = None if self.targets is None else [self.targets[n] for n in places]
        return Batch(images, annotations, self.as_list, targets)

    @property
    def device(self) -> torch.device:
        return self.images[0].device

    def form(self, place: int) -> Hashable:
        """Images of equal form can share a pass."""
        image = self.images[place]
        return image.shape, image.dtype, self.annotations[place].has_pixel_mask

    def stacked(self) -> Tensor:
        """Images of one size as a new tensor, which a model may then change in place."""
        if isinstance(self.images, Tensor):
            return self.images.clone()
        return torch.stack(list(self.images))

    def with_images(self, images: Tensor) -> Batch:
        """Variants of a batch's only image, which all have its labels."""
        [annotation] = self.annotations
        return Batch(images, [annotation] * len(images), self.as_list)
