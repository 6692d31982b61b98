"""What the swap test found for a class, and how to say it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Status = Literal["alert", "clean", "undecided", "not testable"]


@dataclass(frozen=True)
class Carrier:
    """A concept that lies on the background, and loses relevance when that is swapped.

    ``fall`` is how much of the layer's relevance it loses, and ``context`` its context score.
    """

    layer: str
    index: int
    fall: float
    context: float


@dataclass(frozen=True)
class Verdict:
    """One class's result. Figures that could not be computed are NaN, and ``reason`` says why.

    Attributes:
        label: the class index.
        name: its name.
        status: ``"alert"``, ``"clean"``, ``"undecided"`` or ``"not testable"``.
        reliance: the share of its score that the class loses out of context.
        lower: the lower bound. Those of all classes and rounds hold together at 95 %.
        upper: the upper bound, which holds at 95 % over all rounds.
        images: how many of the sampled images have the class.
        objects: how many objects were swapped.
        swaps: how many pairs of images that took.
        neighbours: the classes that were replaced, where too few images lack this one. The
            figures are those for the first.
        leans_on: the labelled class whose absence causes the loss, if there is one.
        concepts: the concepts that carry an alert.
        reason: why the class is undecided or not testable.
        tested_at: None if it is from the latest validation. If that was not measured, the step of
            the last one that was.
    """

    label: int
    name: str
    status: Status
    reliance: float = math.nan
    lower: float = math.nan
    upper: float = math.nan
    images: int = 0
    objects: int = 0
    swaps: int = 0
    neighbours: tuple[str, ...] = ()
    leans_on: str | None = None
    concepts: tuple[Carrier, ...] = ()
    reason: str = ""
    tested_at: int | None = None

    @property
    def has_figures(self) -> bool:
        return not math.isnan(self.reliance)

    @property
    def note(self) -> str:
        age = "" if self.tested_at is None else f"as of step {self.tested_at}"
        return "; ".join(filter(None, (self.reason, age)))

    @property
    def interval(self) -> str:
        lower = f"{round(100 * self.lower)}%" if self.lower > -1 else "under -100%"
        return f"{lower} to {round(100 * self.upper)}%"

    def __str__(self) -> str:
        if not self.has_figures:
            return f"{self.name} is {self.status}: {self.note}."
        where = f"when {self.neighbours[0]} is replaced" if self.neighbours else "out of context"
        loss = f"{percent}%" if (percent := round(100 * self.reliance)) >= 0 else "none"
        text = (
            f"{self.name} loses {loss} of its score {where} "
            f"({self.interval}, {self.objects} objects)"
        )
        if self.leans_on is not None and not self.neighbours:
            text += f"; it leans on {self.leans_on}"
        if self.concepts:
            named = ", ".join(f"{each.layer} #{each.index}" for each in self.concepts)
            text += f"; the background concepts that carry it: {named}"
        return f"{text}; {self.note}." if self.note else f"{text}."


def alerts_among(verdicts: Iterable[Verdict]) -> list[Verdict]:
    """The largest reliance first."""
    alerts = (verdict for verdict in verdicts if verdict.status == "alert")
    return sorted(alerts, key=lambda alert: -alert.reliance)
