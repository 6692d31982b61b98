"""``DebiasingTransform``: changes training batches, in any training loop."""

from __future__ import annotations

import random
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import nn

from ..bias.pixels import as_floats, as_type, resize_onto
from ..errors import SetupError, require_counts
from ..sampling.collector import check_memory
from ..tasks import Batch, Task
from ..tasks.base import split_usual
from ..tasks.forms import read_images
from ..tasks.infer import check_task, infer_task
from ..tasks.writing import Changes, with_distinct_tensors, write_images
from .composing import Plan, compose, plan_image
from .store import TrainingStore

MEMORY_GB = 0.5
#: Of a batch's images, for one class by default and for all together.
USUAL_RATE, HIGHEST_RATE = 0.15, 0.5
# The labels of so many batches in a row are read at first, and then those of one in so many.
_READ_EVERY = 4


class DebiasingTransform:
    """Replaces some images of each batch, so that some classes no longer need their surroundings.

    A new image shows such an object in other surroundings, or its usual surroundings without it.
    It is made from earlier batches, and has the right labels. The given batch stays as it was.

    Args:
        classes: the labels to treat, or a dict from each to its share of a batch's images. That is
            0.15 by default, and all together are at most 0.5.
        num_classes: for segmentation, how many output channels the model has.
        task: a ``Segmentation`` or ``Detection``. By default it follows from the targets.
        seed: decides all choices.
        memory_gb: the most memory for earlier images, on the batches' device.

    Attributes:
        rates: for each label, its share of a batch's images. It may be changed at any time.
        latest: the last few new images, each with its plan.

    Example:
        >>> masks = torch.zeros(8, 16, 16, dtype=torch.long)
        >>> masks[:4, 2:6, 2:6] = 1
        >>> debias = DebiasingTransform({1: 0.25}, num_classes=2)
        >>> images, changed = debias((torch.rand(8, 3, 16, 16), masks))
        >>> len(debias.latest), changed.shape
        (2, torch.Size([8, 16, 16]))
    """

    def __init__(
        self,
        classes: Sequence[int] | Mapping[int, float],
        num_classes: int | None = None,
        *,
        task: Task | None = None,
        seed: int = 0,
        memory_gb: float = MEMORY_GB,
    ) -> None:
        check_task(task)
        check_memory(memory_gb)
        require_counts(num_classes=num_classes)
        if not isinstance(classes, Mapping):
            classes = dict.fromkeys(np.atleast_1d(classes).tolist(), USUAL_RATE)
        labels = range(max(2, num_classes or sys.maxsize))
        if not all(
            isinstance(k, Integral) and int(k) in labels and 0 <= r <= 1 for k, r in classes.items()
        ):
            raise SetupError(
                "classes must be indices of the model's classes, or a dict from them to shares, "
                f"not {classes!r}."
            )
        self.rates = {int(label): rate for label, rate in classes.items()}
        self._is_checked = False
        self._task, self._num_classes, self._memory_gb = task, num_classes, memory_gb
        self.latest: list[tuple[Plan, Batch]] = []
        self.restart(seed)

    def restart(self, seed: object) -> None:
        """Forget all images. What follows depends only on this seed and the batches."""
        self._chance, self._calls = random.Random(repr(seed)), 0
        self._store = TrainingStore(self._memory_gb)

    def check(self, batch: Any) -> None:
        """Raises ``SetupError`` if this kind of batch cannot be written back."""
        given, _ = self._split(batch)
        size = read_images(given).annotations[0].size
        if readable := self._read(batch, is_strict=True):
            self._written(batch, {0: _fitted(readable[0], size)})
            self._is_checked = True

    @torch.no_grad()
    def __call__(self, batch: Any) -> Any:
        """The batch in its own form."""
        labels = sorted(label for label, rate in self.rates.items() if rate)
        if not labels:
            return batch
        if not self._is_checked:
            self.check(batch)
        is_read = self._calls < _READ_EVERY or self._calls % _READ_EVERY == 0
        if is_read and (readable := self._read(batch)):
            self._store.add(Batch.joined(readable), labels, self._chance)
        self._calls += 1
        images = _pixels(self._split(batch)[0])
        if not (plans := self._plans(labels, len(images))):
            return batch
        assert self._task is not None
        made = compose(plans, self._task.has_boxes, self._chance)
        self.latest = [*self.latest, *zip(plans, made, strict=True)][-6:]
        places = self._chance.sample(range(len(images)), len(plans))
        pairs = zip(places, made, strict=True)
        return self._written(batch, {n: _fitted(one, images[n].shape[1:]) for n, one in pairs})

    def _plans(self, labels: Sequence[int], images: int) -> list[Plan]:
        rates, chance = [self.rates[label] for label in labels], self._chance
        count, plans = int(images * min(sum(rates), HIGHEST_RATE) + chance.random()), []
        for label in chance.choices(labels, rates, k=count):
            example = self._store.example(label, chance)
            if example and (donor := self._store.donor(label, example, chance)):
                plans.append(plan_image(label, example, donor, chance))
        return plans

    def _split(self, batch: Any) -> tuple[Any, Any]:
        self._task = self._task or infer_task(split_usual(batch)[1], nn.Identity())
        if self._num_classes is None and not self._task.has_boxes:
            raise SetupError("For segmentation, pass num_classes: the model's output channels.")
        return self._task.split(batch)

    def _read(self, batch: Any, is_strict: bool = False) -> list[Batch]:
        """The images whose labels can all be written again, which a crowd's cannot."""
        images, targets = self._split(batch)
        assert self._task is not None
        found, errors = [], []
        for one in self._task.parse(images, targets):
            try:
                found.append(self._task.annotate(one, self._num_classes))
            except SetupError as error:
                errors.append(error)
        if is_strict and len(errors) > len(found):
            raise errors[0]
        if not self._task.has_boxes:
            return found
        return [
            one for one in found if one.annotations[0].valid.area == one.annotations[0].inside.area
        ]

    def _written(self, batch: Any, treated: Mapping[int, Batch]) -> Any:
        assert self._task is not None
        batch = with_distinct_tensors(batch)
        (images, targets), changes = self._task.split(batch), Changes(is_trial=not self._is_checked)
        annotations = {place: one.annotations[0] for place, one in treated.items()}
        write_images(changes, images, treated)
        self._task.write(changes, targets, annotations, len(_pixels(images)))
        return changes.applied_to(batch, next(iter(annotations.values())).size)


def _pixels(images: Any) -> Any:
    """Without the padding mask that may come with them."""
    return images["pixel_values"] if isinstance(images, Mapping) else images


def _fitted(one: Batch, size: Sequence[int]) -> Batch:
    """Stretched to the size of the image whose place it takes."""
    [image], [own] = one.images, one.annotations
    if own.size == tuple(size):
        return one
    blank = read_images(as_floats(image).new_zeros(1, len(image), *size))
    [stretched] = resize_onto(one, blank.stacked(), blank.annotations)
    annotation = replace(own.resized_to(blank.annotations[0]), unknown_values=own.unknown_values)
    return Batch([as_type(stretched, image.dtype)], [annotation])
