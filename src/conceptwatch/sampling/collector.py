"""Reads each data loader's batches into a ``Sampler``."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..distributed import Ranks
from ..errors import SetupError
from ..isolation import isolated
from ..model import FrozenModel
from ..tasks import Batch, Task
from ..tasks.forms import describe
from ..tasks.numbering import MaskValues, check_against_model
from .fingerprint import fingerprints
from .names import image_names
from .reader import BatchReader
from .sample import Sample
from .sampler import Sampler
from .step import Step
from .store import ImageStore

MEMORY_GB = 2.0
#: A data loader's batch → for each image the name or number of its video, patient or site.
Groups = Callable[[Any], Iterable[Any]]
# More unreadable labels than this are a wrong format, in which the others may be misread.
_FEW_IMAGES, _SMALL_SHARE = 2, 0.05
_MOST_NAMED, _COMPARED_IMAGES = 5, 8
_UNSEEN = (
    "the step was not seen to call the network, so it gets the batch's images as they are. If "
    "they need preparing, do that in the task's forward="
)


class Collector:
    """Leaves out single images that cannot be read, and says so.

    It holds one sample for all who ``request`` it, until the last of them has called ``release``.

    Attributes:
        reader: knows the task and the class names.
        groups: which images belong together.
        step: the step that is running, if it is watched.
        values: those of all masks.
        left_out: a line for each image that was left out of the sample.
    """

    def __init__(
        self, task: Task | None, class_names: dict[int, str] | None, groups: Groups | None = None
    ) -> None:
        self.reader, self.groups = BatchReader(task, class_names), groups
        self.step: Step | None = None
        self._store: ImageStore | None = None
        self._reset()

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a Trainer may be made during a validation. It gets no sample."""
        dropped = dict.fromkeys(["step", "_store", "_sample"])
        return vars(self) | dropped | {"_samplers": {}, "_requests": {}}

    def _reset(self) -> None:
        self.left_out: list[str] = []
        self._requests: dict[object, int] = {}
        self._samplers: dict[int, Sampler] = {}
        self._images, self._has_step = 0, False
        self.values = MaskValues()
        self._label_errors: list[str] = []
        self._last_place: str | None = None
        self._fault: str | None = None
        self._sample: Sample | None = None

    def watch(self, step: Step, device: torch.device) -> None:
        """Before the step runs. Of several who ask for one batch, the first counts."""
        if self.step is None or self.step.place != step.place:
            self.stop_watching()
            self.step = step
            if self.reader.task is None or self.reader.task.forward is None:
                step.watch(device)

    def stop_watching(self) -> None:
        if self.step is not None:
            self.step.stop()
        self.step = None

    def check(self, step: Step, device: torch.device, is_training: bool = False) -> Batch | None:
        """Try the set-up on one batch. Returns one of its images, if any can be used."""
        one = self.reader.check(step, device, is_training)
        if one is not None and self.groups is not None and not is_training:
            self._groups_of(step, self.reader.read(step, device)[2])
        return one

    def request(self, user: object, per_class: int, memory_gb: float) -> None:
        """Before the first batch: ``user`` needs this many objects of each class."""
        requests = self._requests | {user: per_class}
        self.close()
        self._requests, self._store = requests, ImageStore(memory_gb)

    def release(self, user: object) -> None:
        self._requests.pop(user, None)
        if not self._requests:
            self.close()

    def add(self, step: Step, device: torch.device) -> None:
        """A repeat of the last batch is passed over. It never raises."""
        is_open = self._store and self.reader.is_checked and not self._fault
        if not is_open or step.place == self._last_place:
            return
        self._last_place, self._has_step = step.place, hasattr(step.module, step.name)
        try:
            with isolated(device, exact=False):
                self._add(step, device)
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        """The sample would lack images, so ``sample`` raises this instead."""
        self._fault = self._fault or f"{type(error).__name__}: {error}"

    def sample(self, device: torch.device, ranks: Ranks) -> Sample:
        if self._sample is None:
            loaders = self._agree(ranks)
            try:
                parts = [self._sampler(loader).sample(device, ranks) for loader in loaders]
            except RuntimeError as error:
                self.fail(error)
                raise
            self._sample = Sample.pooled(parts)
        return self._sample

    def check_numbering(self, model: FrozenModel, sample: Sample) -> None:
        """Where the masks' values leave a doubt, the model's predictions settle it."""

        def check() -> None:
            ones = [sample.load([key]) for key in sample.images[:_COMPARED_IMAGES]]
            predictions = [next(model.predict(one, exact=False)) for one in ones]
            with model.task.own_advice():
                check_against_model(predictions, [one.annotations[0] for one in ones])

        if self.values.may_start_at_one(self.reader.num_classes):
            sample.ranks.gather(check)

    def notes(self) -> list[str]:
        lines = [f"left out {line}" for line in self.left_out[:_MOST_NAMED]]
        if (more := len(self.left_out) - _MOST_NAMED) > 0:
            lines.append(f"left out {more} more images")
        assert self.reader.task is not None
        if self._samplers and not self.reader.preparations and self.reader.task.forward is None:
            lines += [_UNSEEN] * self._has_step
        return lines + [
            f"passed over loader {loader}, which has no masks or boxes to read: {reason}"
            for loader, reason in sorted(self.reader.passed_over.items())
        ]

    def close(self) -> None:
        if self._store is not None:
            self._store.close()
        self._store = None
        self._reset()

    def _sampler(self, loader: int) -> Sampler:
        assert self._store is not None
        if loader not in self._samplers:
            self._samplers[loader] = Sampler(max(self._requests.values()), self._store, loader)
        return self._samplers[loader]

    def _add(self, step: Step, device: torch.device) -> None:
        was_unseen = step.loader not in self.reader.preparations
        readable, errors, count = self.reader.read(step, device)
        if not count:
            return
        if was_unseen and self.reader.preparations.get(step.loader):
            # The step passed over the batches so far, whose images then came unprepared.
            self._samplers.pop(step.loader, None)
        reasons = {position: str(error) for position, error in errors.items()}
        self._images += count
        self._label_errors += reasons.values()
        unseen = range(len(readable) + len(errors), count)
        reasons |= dict.fromkeys(unseen, "The step did not prepare it for the network.")
        self.values.add(one.annotations[0] for one in readable.values())
        batch, groups = Batch.joined([*readable.values()]), self._groups_of(step, count)
        usable = {}
        for place, (position, key) in enumerate(zip(readable, fingerprints(batch), strict=True)):
            if key is None:
                reasons[position] = "It has NaN or infinite pixels."
            else:
                usable[place] = key
        given, positions = image_names(step.batch, count), [[*readable][place] for place in usable]
        if usable:
            own = [groups[position] for position in positions] if groups else []
            names = [given[n] if given else f"image {n} of {step.place}" for n in positions]
            self._sampler(step.loader).add([*usable.values()], batch.take(usable), own, names)
        for position, reason in sorted(reasons.items()):
            name = f" ({given[position]})" if given else ""
            self.left_out.append(f"image {position} of {step.place}{name}: {reason}")

    def _groups_of(self, step: Step, count: int) -> list[str]:
        if self.groups is None:
            return []
        given = self.groups(step.batch)
        listed = given.tolist() if isinstance(given, Tensor) else given
        names = list(map(str, listed)) if isinstance(listed, Iterable) else []
        if isinstance(given, str) or len(names) != count:
            raise SetupError(
                f"groups= must give one name or number for each of the batch's {count} images, but "
                f"gave {describe(given)}."
            )
        return names

    def _agree(self, ranks: Ranks) -> list[int]:
        """Exchange faults before anything else, and return the loaders that gave images.

        A rank that saw no batch learns the set-up.
        """
        reader = self.reader

        def state() -> tuple[Any, ...]:
            if self._fault is not None:
                raise RuntimeError(self._fault)
            setup = type(reader.task), reader.num_classes, reader.preparations
            counts = (
                self._images,
                self._label_errors,
                self.left_out,
                set(self._samplers),
                self.values,
            )
            return setup if reader.is_checked else None, *counts

        setups, counts, errors, left_out, loaders, values = zip(*ranks.gather(state), strict=True)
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
        task, num_classes, preparations = next(filter(None, setups))
        reader.task, self.left_out = reader.task or task(), lines
        reader.preparations = preparations | reader.preparations
        reader.set_classes(num_classes)
        self.values = MaskValues()
        for own in values:
            self.values.merge(own)
        assert reader.task is not None
        with reader.task.own_advice():
            self.values.check(num_classes)
        return sorted(set().union(*loaders))


def check_memory(memory_gb: float) -> None:
    if not (isinstance(memory_gb, int | float) and memory_gb > 0):
        raise SetupError(f"memory_gb must be a number over 0, not {memory_gb!r}.")


def check_groups(groups: object) -> None:
    if not (groups is None or callable(groups)):
        raise SetupError(
            f"groups must be a function of the batch, such as lambda batch: batch['video'], not "
            f"{groups!r}."
        )
