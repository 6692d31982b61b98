"""What one validation's measurements have in common: the model, the task and the chosen images."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch

from ..tasks import Sample, Task
from ..tasks.bank import Bank, Pick
from .explainer import Explainer, Trace, record
from .forward import Subject

Item = TypeVar("Item")
Result = TypeVar("Result")


class Spread(Protocol):
    def __call__(
        self, work: Callable[[Item], Result], items: Sequence[Item], description: str
    ) -> list[Result]:
        """``map``, with the items shared between the processes. Each gets all results."""


@dataclass(frozen=True)
class Study:
    subject: Subject
    task: Task
    num_classes: int | None
    bank: Bank
    device: torch.device
    spread: Spread

    def sample(self, image: bytes) -> Sample:
        return self.bank.samples[image].copy_to(self.device)


def by_image(picks: Iterable[Pick]) -> dict[bytes, list[Pick]]:
    grouped = defaultdict(list)
    for pick in picks:
        grouped[pick.image].append(pick)
    return grouped


@dataclass(frozen=True)
class Job:
    """One monitor's part in the shared passes: ``visit`` sees each image that has ``picks``."""

    explainer: Explainer
    picks: Sequence[Pick]
    visit: Callable[[Trace, list[Pick]], Any]


@dataclass
class Outcome:
    """What a job's visits gave, in the order of the images, or the fault that ended them."""

    job: Job | None = None
    results: list[Any] = field(default_factory=list)
    fault: str | None = None
    seconds: float = 0.0

    @contextmanager
    def timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - started


def run_jobs(study: Study, jobs: Sequence[Job], description: str) -> list[Outcome]:
    """Records each image once, however many jobs want it. A job's fault spares the others."""
    wanted = [by_image(job.picks) for job in jobs]

    def work(image: bytes) -> dict[int, Outcome]:
        sample, recording = study.sample(image), None
        trace: Trace | None
        outcomes = {number: Outcome() for number, picks in enumerate(wanted) if image in picks}
        # Those that replay go first, so that the last job can let go of the record.
        numbers = sorted(outcomes, key=lambda number: not jobs[number].explainer.replays)
        for number in numbers:
            job, outcome = jobs[number], outcomes[number]
            try:
                if recording is None:
                    watched = [name for each in jobs for name in each.explainer.watched(sample)]
                    with outcomes[min(outcomes)].timed():
                        recording = record(study.subject, study.task, sample, watched)
                with outcome.timed():
                    trace = job.explainer.trace(sample, recording)
                    if number == numbers[-1]:
                        recording = None
                    outcome.results.append(job.visit(trace, wanted[number][image]))
            except Exception as error:
                outcome.fault = f"{type(error).__name__}: {error}"
            trace = None  # Before the next job makes its own, also after running out of memory.
        return outcomes

    totals = [Outcome(job) for job in jobs]
    for outcomes in study.spread(work, sorted(set().union(*wanted)), description):
        for number, outcome in outcomes.items():
            totals[number].results += outcome.results
            totals[number].fault = totals[number].fault or outcome.fault
            totals[number].seconds += outcome.seconds
    return totals
