"""Reads a step's batch as the network gets it, and learns the set-up from the first ones."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from ..errors import SetupError
from ..model import FrozenModel
from ..tasks import Batch, Task
from ..tasks.forms import split_batch
from ..tasks.infer import infer_task
from ..tasks.names import ClassNames
from .fingerprint import fingerprints
from .preparation import Preparation
from .step import Step, are_equal


class BatchReader:
    """Tells the task from the first batch, and what each loader's step does to its images.

    Attributes:
        task: None until it is known.
        names: the class names, checked against the model.
        num_classes: the model's, if its output tells.
        is_checked: whether the model has run on a batch.
        preparations: by loader. None where the network gets the images as they are.
        passed_over: for each loader that has no labels to read, why.
    """

    def __init__(self, task: Task | None, class_names: dict[int, str] | None) -> None:
        self.task, self._class_names = task, class_names
        self.names = ClassNames(class_names)
        self.num_classes: int | None = None
        self.is_checked = False
        self.preparations: dict[int, Preparation | None] = {}
        self.passed_over: dict[int, str] = {}
        self._unreadable: set[bytes | None] = set()

    def check(self, step: Step, device: torch.device) -> Batch | None:
        """Try the set-up on one batch. Returns one of its images, if any can be used."""
        if not (given := self._parse(step, device)):
            return None
        assert self.task is not None
        prepared = self._prepared(given, step)
        if not self.is_checked:
            [prediction] = FrozenModel(step.network, self.task, device).predict(prepared[0])
            self.set_classes(prediction.num_classes)
        readable, errors = self._annotate(given, prepared, step)
        self.is_checked = True
        # One unreadable image may be just that, also in a batch of one. Two are a mistake.
        self._unreadable |= {fingerprints(given[position])[0] for position in errors}
        if len(errors) > 1 or (errors and len(self._unreadable) > 1):
            raise next(iter(errors.values()))
        self.names.require(k for one in readable.values() for k in one.annotations[0].labels)
        return next((one for one in readable.values() if one.images[0].isfinite().all()), None)

    def read(
        self, step: Step, device: torch.device
    ) -> tuple[dict[int, Batch], dict[int, SetupError]]:
        """By their place in the batch: the images whose labels can be read, and the others."""
        given = self._parse(step, device)
        return self._annotate(given, self._prepared(given, step), step) if given else ({}, {})

    def set_classes(self, num_classes: int | None) -> None:
        self.num_classes = num_classes
        if self._class_names is not None and self.task is not None:
            self.names = ClassNames(self.task.names(self._class_names, num_classes))

    def _parse(self, step: Step, device: torch.device) -> Batch | None:
        """Of several loaders, some may serve other purposes, as long as one has labels."""
        try:
            task = self.task or infer_task(split_batch(step.batch)[1])
            batch = task.parse(*task.split(step.batch))
        except Exception as error:
            others = len(self.passed_over.keys() - {step.loader})
            if step.loader in self.preparations or others == step.loaders - 1:
                raise
            self.passed_over[step.loader] = str(error)
            return None
        self.task = task
        return replace(batch, images=[image.to(device) for image in batch.images])

    def _prepared(self, given: Batch, step: Step) -> Batch:
        assert self.task is not None
        if step.loader not in self.preparations:
            images = None
            # A step can need what only its own loop provides, such as a Trainer.
            with suppress(Exception):
                images = step.network_input() if self.task.forward is None else None
            found = None
            if images is not None and not are_equal(images, given.images):
                found = Preparation.between(list(given.images), images)
            self.preparations[step.loader] = found
        if (preparation := self.preparations[step.loader]) is None:
            return given
        return preparation.images_of(given, step.network_input())

    def _annotate(
        self, given: Batch, prepared: Batch, step: Step
    ) -> tuple[dict[int, Batch], dict[int, SetupError]]:
        assert self.task is not None
        readable, errors, preparation = {}, {}, self.preparations[step.loader]
        for position, (one, seen) in enumerate(zip(given, prepared, strict=True)):
            try:
                readable[position] = one = self.task.annotate(one, self.num_classes)
            except SetupError as error:
                errors[position] = error
                continue
            if preparation is not None:
                moved = preparation.move(one.annotations[0], seen.annotations[0].size)
                readable[position] = replace(seen, annotations=[moved])
        return readable, errors


def name_of(loader_batch: Any, position: int, count: int) -> str:
    """The image's file name or the like, if the batch has one text for each image."""
    parts = list(loader_batch.values()) if isinstance(loader_batch, Mapping) else loader_batch
    for part in parts if isinstance(parts, list | tuple) else ():
        if isinstance(part, list | tuple) and len(part) == count and isinstance(part[0], str):
            return f" ({part[position]})"
    return ""
