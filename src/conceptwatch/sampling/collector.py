"""Reads a data loader's batches into a ``Sampler``."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..distributed import Ranks
from ..errors import SetupError
from ..isolation import isolated
from ..model import FrozenModel
from ..tasks import Batch, Task
from ..tasks.forms import split_batch
from ..tasks.infer import infer_task
from ..tasks.names import ClassNames
from .fingerprint import fingerprints
from .sample import Sample
from .sampler import Sampler

MEMORY_GB = 2.0
# More unreadable labels than this are a wrong format, in which the others may be misread.
_FEW_IMAGES, _SMALL_SHARE = 2, 0.05
_MOST_NAMED = 5


class Collector:
    """Tells the task from the first batch, and leaves out single images that cannot be read.

    It holds one sample for all who ``request`` it, until the last of them has called ``release``.

    Attributes:
        task: None until it is known.
        names: the class names, checked against the model.
        left_out: a line for each image that was left out of the sample.
    """

    def __init__(self, task: Task | None, class_names: dict[int, str] | None) -> None:
        self.task, self._class_names = task, class_names
        self.names = ClassNames(class_names)
        self._num_classes: int | None = None
        self._is_checked = False
        self._unreadable: set[bytes | None] = set()
        self._sampler: Sampler | None = None
        self._reset()

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a Trainer may be made during a validation. It gets no sample."""
        return vars(self) | {"_sampler": None, "_sample": None, "_requests": {}}

    def _reset(self) -> None:
        self.left_out: list[str] = []
        self._requests: dict[object, int] = {}
        self._images = 0
        self._label_errors: list[str] = []
        self._last_place: str | None = None
        self._fault: str | None = None
        self._sample: Sample | None = None

    def check(self, network: nn.Module, loader_batch: Any, device: torch.device) -> Batch | None:
        """Try the set-up on one batch. Returns one of its images, if any can be used."""
        task = self.task = self.task or infer_task(split_batch(loader_batch)[1])
        batch = _parse(task, loader_batch, device)
        if not batch:
            return None
        if not self._is_checked:
            [prediction] = FrozenModel(network, task, device).predict(batch[0])
            self._set_classes(prediction.num_classes)
        readable, errors = self._annotate(batch)
        self._is_checked = True
        # One unreadable image may be just that, also in a batch of one. Two are a mistake.
        self._unreadable |= {fingerprints(batch[position])[0] for position in errors}
        if len(errors) > 1 or (errors and len(self._unreadable) > 1):
            raise next(iter(errors.values()))
        self.names.require(k for one in readable.values() for k in one.annotations[0].labels)
        return next((one for one in readable.values() if one.images[0].isfinite().all()), None)

    def request(self, user: object, per_class: int, memory_gb: float) -> None:
        """Before the first batch: ``user`` needs this many objects of each class."""
        requests = self._requests | {user: per_class}
        self.close()
        self._requests, self._sampler = requests, Sampler(max(requests.values()), memory_gb)

    def release(self, user: object) -> None:
        self._requests.pop(user, None)
        if not self._requests:
            self.close()

    def add(self, loader_batch: Any, place: str, device: torch.device) -> None:
        """``place`` names the batch, and a repeat of the last is passed over. It never raises."""
        if not self._sampler or not self._is_checked or self._fault or place == self._last_place:
            return
        self._last_place = place
        try:
            with isolated(device, exact=False):
                self._add(self._sampler, loader_batch, place, device)
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        """The sample would lack images, so ``sample`` raises this instead."""
        self._fault = self._fault or f"{type(error).__name__}: {error}"

    def sample(self, device: torch.device, ranks: Ranks) -> Sample:
        if self._sample is None:
            assert self._sampler is not None
            self._agree(ranks)
            try:
                self._sample = self._sampler.sample(device, ranks)
            except RuntimeError as error:
                self.fail(error)
                raise
        return self._sample

    def notes(self) -> list[str]:
        more = len(self.left_out) - _MOST_NAMED
        lines = [f"left out {line}" for line in self.left_out[:_MOST_NAMED]]
        return [*lines, f"left out {more} more images"] if more > 0 else lines

    def close(self) -> None:
        if self._sampler is not None:
            self._sampler.close()
        self._sampler = None
        self._reset()

    def _set_classes(self, num_classes: int | None) -> None:
        self._num_classes = num_classes
        if self._class_names is not None and self.task is not None:
            self.names = ClassNames(self.task.names(self._class_names, num_classes))

    def _annotate(self, batch: Batch) -> tuple[dict[int, Batch], dict[int, SetupError]]:
        """By their place in the batch: the images whose labels can be read, and the others."""
        assert self.task is not None
        readable, errors = {}, {}
        for position, one in enumerate(batch):
            try:
                readable[position] = self.task.annotate(one, self._num_classes)
            except SetupError as error:
                errors[position] = error
        return readable, errors

    def _add(self, sampler: Sampler, loader_batch: Any, place: str, device: torch.device) -> None:
        assert self.task is not None
        batch = _parse(self.task, loader_batch, device)
        readable, errors = self._annotate(batch)
        reasons = {position: str(error) for position, error in errors.items()}
        self._images += len(batch)
        self._label_errors += reasons.values()
        images = [one.images[0] for one in readable.values()]
        keys = fingerprints(Batch(images, [one.annotations[0] for one in readable.values()]))
        for (position, one), key in zip(readable.items(), keys, strict=True):
            if key is None:
                reasons[position] = "It has NaN or infinite pixels."
            else:
                sampler.add(key, one)
        for position, reason in sorted(reasons.items()):
            name = _name_of(loader_batch, position, len(batch))
            self.left_out.append(f"image {position} of {place}{name}: {reason}")

    def _agree(self, ranks: Ranks) -> None:
        """Exchange faults before anything else. A rank that saw no batch learns the set-up."""

        def state() -> tuple[Any, ...]:
            if self._fault is not None:
                raise RuntimeError(self._fault)
            setup = (type(self.task), self._num_classes) if self._is_checked else None
            return setup, self._images, self._label_errors, self.left_out

        setups, counts, errors, left_out = zip(*ranks.gather(state), strict=True)
        images, unreadable = sum(counts), [line for own in errors for line in own]
        lines = [
            line if ranks.world_size == 1 else f"rank {rank}'s {line}"
            for rank, own in enumerate(left_out)
            for line in own
        ]
        if len(unreadable) > max(_FEW_IMAGES, _SMALL_SHARE * images):
            raise SetupError(
                f"The labels of {len(unreadable)} of {images} images cannot be read. "
                f"{unreadable[0]}"
            )
        if len(lines) == images:
            kind = SetupError if unreadable else RuntimeError
            raise kind(" ".join(["The validation had no usable images.", *lines[:1]]))
        task, num_classes = next(filter(None, setups))
        self.task, self.left_out = self.task or task(), lines
        self._set_classes(num_classes)


def check_memory(memory_gb: float) -> None:
    if not (isinstance(memory_gb, int | float) and memory_gb > 0):
        raise SetupError(f"memory_gb must be a number over 0, not {memory_gb!r}.")


def _parse(task: Task, loader_batch: Any, device: torch.device) -> Batch:
    batch = task.parse(*task.split(loader_batch))
    return replace(batch, images=[image.to(device) for image in batch.images])


def _name_of(loader_batch: Any, position: int, count: int) -> str:
    """The image's file name or the like, if the batch has one text for each image."""
    parts = list(loader_batch.values()) if isinstance(loader_batch, Mapping) else loader_batch
    for part in parts if isinstance(parts, list | tuple) else ():
        if isinstance(part, list | tuple) and len(part) == count and isinstance(part[0], str):
            return f" ({part[position]})"
    return ""
