"""Monitors that watch the same network share one bank of samples and one set of records."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Any

from torch import nn

from ..board.text import tag
from ..errors import SetupError
from ..relevance.forward import Subject
from ..relevance.study import Outcome, Study, run_jobs
from ..tasks import Task
from ..tasks.bank import Bank
from ..tasks.batches import split_batch
from ..tasks.infer import infer_task
from ..tasks.names import ClassNames
from .allowance import count_pixels
from .network import find_network
from .ranks import MeasurementError, gathered, merged, spread

if TYPE_CHECKING:
    from .monitor import Monitor

MEMORY_GB = 2.0


class Team:
    def __init__(
        self, model: str | None, task: Task | None, class_names: dict[int, str] | None
    ) -> None:
        self.members: list[Monitor] = []
        self._due: list[Monitor] = []
        self._model, self._task, self._class_names = model, task, class_names
        self._num_classes: int | None = None
        self._checked = False
        self._bank = Bank(1)
        self._fault: str | None = None
        self._seconds = 0.0

    @staticmethod
    def form(monitors: Sequence[Monitor]) -> None:
        """A monitor that was given no model, task or class names takes another's."""

        def setting(monitor: Monitor, name: str) -> Any:
            given = (getattr(each, name) for each in (monitor, *monitors))
            return next((value for value in given if value is not None), None)

        teams: list[Team] = []
        for monitor in monitors:
            own = tuple(setting(monitor, name) for name in ("_model", "_task", "_class_names"))
            alike = [team for team in teams if (team._model, team._task, team._class_names) == own]
            monitor._team = alike[0] if alike else Team(*own)
            monitor._team.members.append(monitor)
            teams.append(monitor._team)

    def network(self, pl_module: Any) -> nn.Module:
        return find_network(pl_module, self._model)

    def count(self, training_batch: Any) -> None:
        # A batch that cannot be read earns the least budget, and must not end the training.
        with suppress(Exception):
            pixels = count_pixels(training_batch)
            for member in self.members:
                member._allowance.trained += pixels

    def check_on_training_batch(self, pl_module: Any, batch: Any) -> None:
        try:
            self._check(pl_module, batch)
        except SetupError as error:
            raise type(error)(
                f"{error}\n(This was a training batch, as the sanity check is off. If validation "
                "batches differ, set num_sanity_val_steps=1.)"
            ) from error

    def begin(self, trainer: Any) -> None:
        self._due = [member for member in self.members if member._is_due(trainer)]
        self._bank = Bank(
            max((member._objects_needed(trainer) for member in self._due), default=1),
            1e9 * min(filter(None, (each._memory_gb for each in self.members)), default=MEMORY_GB),
        )
        self._fault, self._seconds = None, 0.0

    def collect(self, trainer: Any, pl_module: Any, batch: Any) -> None:
        started = time.perf_counter()
        self._check(pl_module, batch)
        if self._checked and self._due and self._fault is None:
            try:
                self._read(batch, keep=not trainer.sanity_checking)
            except Exception as error:
                if trainer.sanity_checking:
                    raise
                self._fault = str(error)
        self._seconds += time.perf_counter() - started

    def measure(self, trainer: Any, pl_module: Any) -> None:
        started = time.perf_counter()
        for member in self.members:
            member._outlet.withdraw(trainer)
            if member in self._due:
                member._forget()
            else:
                member._outlet.log(trainer, pl_module, {})
        if not self._due:
            return
        try:
            study = self._study(trainer, pl_module)
            self._fund(trainer, study)
            self._seconds += time.perf_counter() - started
            outcomes = self._shared_passes(study)
        except Exception as error:
            for member in self._due:
                member._outlet.fail(trainer, pl_module, error)
            return
        finally:
            self._bank = Bank(1)
        for outcome in outcomes[:1]:
            outcome.seconds += self._seconds
        for member, outcome in zip(self._due, outcomes, strict=True):
            started = time.perf_counter() - outcome.seconds
            try:
                if outcome.fault is not None:
                    raise MeasurementError(outcome.fault)
                page = member._measure(trainer, study, self._names(), outcome)
            except Exception as error:
                member._forget()
                member._outlet.fail(trainer, pl_module, error)
                continue
            page.scalars[tag("cost", member.key, "seconds")] = time.perf_counter() - started
            member._allowance.close(member._purse)
            member._outlet.publish(trainer, pl_module, page)
            member._published(trainer)

    def _fund(self, trainer: Any, study: Study) -> None:
        trained = gathered(lambda: [m._allowance.trained for m in self._due], trainer.world_size)
        image = fmean([math.prod(sample.size) for sample in study.bank.samples.values()] or [1])
        for member, pixels in zip([*self._due], zip(*trained, strict=True), strict=True):
            if not member._fund(trainer, sum(pixels), image):
                self._due.remove(member)
                name = type(member).__name__
                member._outlet.tell(trainer, f"{name} skips a validation to keep to its budget")

    def _shared_passes(self, study: Study) -> list[Outcome]:
        jobs = [member._job(study, self._names()) for member in self._due]
        outcomes = iter(run_jobs(study, [job for job in jobs if job], "Explaining"))
        return [next(outcomes) if job else Outcome() for job in jobs]

    def _study(self, trainer: Any, pl_module: Any) -> Study:
        subjects = []

        def state() -> tuple[Any, ...] | None:
            if self._fault is not None:
                raise MeasurementError(self._fault)
            subjects.append(Subject(self.network(pl_module)))
            layers = [member._layers for member in self.members]
            return (type(self._task), self._num_classes, layers) if self._checked else None

        # A rank that saw no batch takes the set-up from one that did.
        known = [each for each in gathered(state, trainer.world_size) if each]
        if not known:
            raise MeasurementError("the validation had no images")
        kind, self._num_classes, layers = known[0]
        self._task = self._task or kind()
        for member, own in zip(self.members, layers, strict=True):
            member._layers = own
        bank = merged(self._bank, trainer.global_rank, trainer.world_size)
        share = partial(spread, trainer)
        return Study(subjects[0], self._task, self._num_classes, bank, pl_module.device, share)

    def _names(self) -> ClassNames:
        if self._class_names is None or self._task is None:
            return ClassNames(self._class_names)
        return ClassNames(self._task.names(self._class_names, self._num_classes))

    def _check(self, pl_module: Any, batch: Any) -> None:
        # A lazy module must get its weights from the user's own first pass and random state.
        if self._checked or any(map(nn.parameter.is_lazy, pl_module.parameters())):
            return
        task = self._task = self._task or infer_task(split_batch(batch)[1])
        subject = Subject(self.network(pl_module))
        for sample in task.samples(*task.split(batch))[:1]:
            predict = partial(subject.predict, task, sample)
            self._num_classes = subject.call(predict, sample.image.device).num_classes
            for member in self.members:
                member._prepare(pl_module, subject, task, sample)
            self._read(batch, keep=False)
            self._checked = True

    def _read(self, batch: Any, keep: bool) -> None:
        assert self._task is not None
        names = self._names()
        for sample in self._task.samples(*self._task.split(batch)):
            labelled = self._task.labelled(sample, self._num_classes)
            names.require(labelled.values())
            if keep:
                self._bank.offer(sample, labelled)
