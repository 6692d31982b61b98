"""Reads a step's batch as the network gets it, and learns the set-up from the first ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from ..errors import SetupError
from ..model import FrozenModel
from ..tasks import Batch, Task
from ..tasks.base import split_usual
from ..tasks.forms import read_images
from ..tasks.infer import infer_task
from ..tasks.names import ClassNames
from ..tasks.numbering import MaskValues
from .fingerprint import fingerprints
from .preparation import Preparation, follow
from .step import Step, are_equal


class BatchReader:
    """Tells the task from the first batch, and what each loader's step does to its images.

    Attributes:
        task: None until it is known.
        names: the class names, checked against the model.
        num_classes: the model's, if its output tells.
        is_checked: whether the model has run on a batch.
        preparations: the latest of each loader whose step was seen. None if it changes nothing.
        passed_over: for each loader that has no labels to read, why.
    """

    def __init__(self, task: Task | None, class_names: dict[int, str] | None) -> None:
        self.task, self.class_names = task, class_names
        self.names = ClassNames(class_names)
        self.num_classes: int | None = None
        self.is_checked = False
        self.preparations: dict[int, Preparation | None] = {}
        self.passed_over: dict[int, str] = {}
        self._values = MaskValues()
        self._labelled: set[int] = set()
        self._unreadable: set[bytes | None] = set()

    def check(self, step: Step, device: torch.device, is_training: bool = False) -> Batch | None:
        """Try the set-up on one batch. Returns one of its images, if any can be used."""
        if is_training:
            # What a training batch shows says nothing of the validation's loaders.
            trial = BatchReader(self.task, self.class_names)
            one = trial.check(step, device)
            self.task, self.is_checked = trial.task, trial.is_checked
            self.set_classes(trial.num_classes)
            return one
        if not (given := self._parse(step, device)) or not (seen := self._prepared(given, step)):
            return None
        assert self.task is not None
        if not self.is_checked:
            [prediction] = FrozenModel(step.network, self.task, device).predict(seen[0][0])
            self.set_classes(prediction.num_classes)
        readable, errors = self._annotate(given, seen)
        self.is_checked = True
        # One unreadable image may be just that, also in a batch of one. Two are a mistake.
        self._unreadable |= {fingerprints(given[position])[0] for position in errors}
        if len(errors) > 1 or (errors and len(self._unreadable) > 1):
            raise next(iter(errors.values()))
        with self.task.own_advice():
            self._values.add(one.annotations[0] for one in readable.values())
            self._values.check(self.num_classes, is_complete=False)
        self.names.require(k for one in readable.values() for k in one.annotations[0].labels)
        return next((one for one in readable.values() if one.images[0].isfinite().all()), None)

    def read(
        self, step: Step, device: torch.device
    ) -> tuple[dict[int, Batch], dict[int, SetupError], int]:
        """By their place: the images whose labels can be read, and the others. Last, the count.

        An image that a step which prepares its images passed over is in neither.
        """
        if not (given := self._parse(step, device)):
            return {}, {}, 0
        return *self._annotate(given, self._prepared(given, step)), len(given)

    def may_prepare(self) -> bool:
        """Whether a step is not known to leave the images as they are."""
        is_stated = self.task is not None and self.task.forward is not None
        return not is_stated and (not self.preparations or any(self.preparations.values()))

    def set_classes(self, num_classes: int | None) -> None:
        self.num_classes = num_classes
        if self.class_names is not None and self.task is not None:
            self.names = ClassNames(self.task.names(self.class_names, num_classes))

    def _parse(self, step: Step, device: torch.device) -> Batch | None:
        """Of several loaders, some may serve other purposes, as long as one has labels."""
        try:
            task = self.task or infer_task(split_usual(step.batch)[1], step.module)
            with task.own_advice():
                batch = task.parse(*task.split(step.batch))
        except Exception as error:
            others = len(self.passed_over.keys() - {step.loader})
            if step.loader in self._labelled or others == step.loaders - 1:
                raise
            self.passed_over[step.loader] = str(error)
            return None
        self.task = task
        self._labelled.add(step.loader)
        return replace(batch, images=[image.to(device) for image in batch.images])

    def _prepared(self, given: Batch, step: Step) -> list[tuple[Batch, Preparation | None]]:
        """The images that the network got, each with the way from the given one."""
        assert self.task is not None
        last = self.preparations.get(step.loader)
        if self.task.forward is not None or step.network_input is None:
            return [(one, None) for one in given if last is None]
        images, as_list = step.network_input
        if are_equal(images[: len(given)], given.images[: len(images)]):
            self.preparations[step.loader] = last
            return [(one, None) for one in given]
        found = follow(last, list(given.images), images)
        self.preparations[step.loader] = found[-1][1]
        return [(read_images([image] if as_list else image[None]), way) for image, way in found]

    def _annotate(
        self, given: Batch, seen: Sequence[tuple[Batch, Preparation | None]]
    ) -> tuple[dict[int, Batch], dict[int, SetupError]]:
        assert self.task is not None
        readable, errors = {}, {}
        for position, (one, (prepared, way)) in enumerate(zip(given, seen, strict=False)):
            try:
                readable[position] = one = self.task.annotate(one, self.num_classes)
            except SetupError as error:
                errors[position] = error
                continue
            if way is not None:
                moved = way.move(one.annotations[0], prepared.annotations[0].size)
                readable[position] = replace(prepared, annotations=[moved])
        return readable, errors
