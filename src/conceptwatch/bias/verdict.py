"""What the swap test found for a class, and how to say it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Status = Literal["alert", "clean", "undecided", "not testable"]
TestName = Literal[
    "background",
    "worst backgrounds",
    "rim",
    "inner rim",
    "neighbour",
    "place",
    "synthetic",
    "phantom",
    "margin",
]
WHERE = {
    "worst backgrounds": "on the worst foreign backgrounds",
    "rim": "when what touches it is replaced",
    "inner rim": "when the doubtful parts of its box are replaced",
    "place": "at other places",
    "synthetic": "on synthetic backgrounds",
}


@dataclass(frozen=True)
class Carrier:
    """A concept that carries an alert: with its activations from the controls, the score returns.

    ``restored`` is its share of the loss. ``fall`` is how much of the layer's relevance it loses in
    the swaps, and ``context`` its context score on the controls.
    """

    layer: str
    index: int
    fall: float
    context: float
    restored: float = math.nan


@dataclass(frozen=True)
class Verdict:
    """One class's result. Figures that could not be computed are NaN, and ``reason`` says why.

    Attributes:
        label: the class index.
        name: its name.
        status: ``"alert"``, ``"clean"``, ``"undecided"`` or ``"not testable"``.
        reliance: the share of its score that the class loses out of context.
        lower: the lower bound, which holds at 95 % or more over all rounds. It is lower with more
            classes, so that a test's false alerts are expected to be at most 5 % of all alerts.
        upper: the upper bound, which holds at 95 % over all rounds.
        images: how many of the sampled images have the class.
        objects: how many objects were swapped.
        swaps: how many pairs of images that took.
        neighbours: the classes that were replaced, where too few images lack this one. The
            figures are those for the first.
        leans_on: the labelled class whose absence causes the loss, if there is one.
        concepts: the concepts that carry an alert, if a few restore half of its loss or more.
        reason: why the class is undecided or not testable.
        tested_at: None if it is from the latest validation. If that was not measured, the step of
            the last one that was.
        loader: the index of its data loader.
        test: which test gave ``reliance``: ``"background"``, ``"worst backgrounds"``, ``"rim"``,
            ``"inner rim"``, ``"neighbour"``, ``"place"`` or ``"synthetic"``.
        loss: the share of its original score that it loses on foreign or synthetic backgrounds,
            the cost of pasting included.
        phantom: the share of its score that its surroundings bring up once it is erased.
        phantom_lower: the lower bound of that.
        phantom_upper: the upper bound.
        has_phantom: whether that is an alert.
        predicted_instead: for an alert, the class that the model most often takes it for where it
            loses the most. ``"nothing"`` if it sees none there, and None if it is only less sure.
        objects_needed: for an undecided class, about how many more objects would decide it. None
            if more would not.
        is_background: whether it covers much of most images. The release check needs no decision
            for such a class.
        restored: for an alert, the share of the loss that its best few concepts restore together.
        restored_by_chance: the same for as many other concepts of their layer, drawn at random.
        since: for an alert during ``fit``, the epoch in which it started.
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
    loader: int = 0
    test: TestName = "background"
    loss: float = math.nan
    phantom: float = math.nan
    phantom_lower: float = math.nan
    phantom_upper: float = math.nan
    has_phantom: bool = False
    predicted_instead: str | None = None
    objects_needed: int | None = None
    is_background: bool = False
    restored: float = math.nan
    restored_by_chance: float = math.nan
    since: int | None = None

    @property
    def key(self) -> tuple[int, int]:
        """The loader and the label, which tell it from the other verdicts of a measurement."""
        return self.loader, self.label

    @property
    def title(self) -> str:
        return f"{self.name} (loader {self.loader})" if self.loader else self.name

    @property
    def has_figures(self) -> bool:
        return not math.isnan(self.reliance)

    @property
    def note(self) -> str:
        age = "" if self.tested_at is None else f"as of step {self.tested_at}"
        return "; ".join(filter(None, (self.reason, age)))

    @property
    def interval(self) -> str:
        return _interval(self.lower, self.upper)

    def __str__(self) -> str:
        parts = [self._reliance_text()] if self.has_figures else []
        if self.has_figures and self.predicted_instead is not None:
            parts.append(f"the model predicts {self.predicted_instead} instead")
        if self.has_phantom:
            bounds = _interval(self.phantom_lower, self.phantom_upper)
            parts.append(
                f"{'it' if parts else self.title} has a phantom: its surroundings alone bring up "
                f"{self.phantom:.0%} of its score ({bounds})"
            )
        if not parts:
            return f"{self.title} is {self.status}: {self.note}."
        if self.leans_on is not None and not self.neighbours:
            parts.append(f"it leans on {self.leans_on}")
        if self.concepts:
            named = ", ".join(f"{each.layer} #{each.index}" for each in self.concepts)
            # Formats 1 to 3 have no shares.
            share = "it" if math.isnan(self.restored) else f"{min(1, self.restored):.0%} of that"
            parts.append(f"the concepts that carry {share}: {named}")
        elif not math.isnan(self.restored):
            best = max(0, self.restored)
            parts.append(
                f"the cause is spread over many concepts, of which the best few carry {best:.0%}"
            )
        return "; ".join(filter(None, [*parts, self.note])) + "."

    def _reliance_text(self) -> str:
        where = WHERE.get(self.test, "out of context")
        if self.neighbours:
            where = f"when {self.neighbours[0]} is replaced"
        loss = f"{percent}%" if (percent := round(100 * self.reliance)) >= 0 else "none"
        figures = f"{self.interval}, {self.objects} objects"
        return f"{self.title} loses {loss} of its score {where} ({figures})"


def _interval(lower: float, upper: float) -> str:
    start = f"{round(100 * lower)}%" if lower > -1 else "under -100%"
    return f"{start} to {round(100 * upper)}%"


def alerts_among(verdicts: Iterable[Verdict]) -> list[Verdict]:
    """The largest reliance first."""
    alerts = (verdict for verdict in verdicts if verdict.status == "alert")
    return sorted(alerts, key=lambda alert: -alert.reliance if alert.has_figures else 0)
