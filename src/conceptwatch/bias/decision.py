"""When a class is decided. The chance of a false alert is shared between classes and rounds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import BiasCheckError, SetupError
from .verdict import Status, TestName, Verdict, alerts_among

RISK = 0.05
FIRST_ROUND = 20
#: With fewer independent images, even a total loss could not be told from chance.
FEWEST_IMAGES = 8
FEWEST_GROUPS = 3
#: Sound classes lose on their worst backgrounds and places too, but seldom this share.
WORST_LOSS = 0.4
#: Sound classes can lose any share in these tests, so they only keep a class from being clean.
WITHOUT_ALERT = ("synthetic", "inner rim", "margin")


@dataclass(frozen=True)
class Criteria:
    """Alert if the lower bound passes ``threshold``; clean if the upper is under ``tolerance``."""

    threshold: float
    tolerance: float
    max_swaps: int

    def __post_init__(self) -> None:
        if not 0 < self.threshold <= self.tolerance < 1:
            raise SetupError(
                "threshold and tolerance are shares of the score, with 0 < threshold ≤ tolerance "
                f"< 1, but they are {self.threshold} and {self.tolerance}."
            )
        if not isinstance(self.max_swaps, int) or self.max_swaps < FIRST_ROUND:
            raise SetupError(
                f"max_swaps must be a whole number of at least {FIRST_ROUND}, not "
                f"{self.max_swaps!r}."
            )

    @property
    def rounds(self) -> list[int]:
        """How many swaps a test has had after each round."""
        doublings = math.ceil(math.log2(self.max_swaps / FIRST_ROUND))
        return [FIRST_ROUND * 2**n for n in range(doublings)] + [self.max_swaps]

    def risks(self, swaps: int, is_last: bool, classes: int, alerts: int) -> tuple[float, float]:
        """The chances that the lower and the upper bound are wrong, in the round of ``swaps``.

        Early rounds get little of the lower bound's. Their noise could reach the threshold at any
        of many validations, while that of late rounds is small beside it. The classes share it
        by Benjamini and Hochberg's rule: each of the ``alerts`` so far adds one share.
        """
        rounds = self.rounds
        own = [count for count in rounds if count == swaps or (is_last and count > swaps)]
        lower = sum(count**2 for count in own) / sum(count**2 for count in rounds)
        return RISK * lower * min(1, (alerts + 1) / classes), RISK * len(own) / len(rounds)

    def status(
        self, test: TestName, share: float, lower: float, upper: float, is_last: bool
    ) -> Status:
        """An estimate over ``threshold`` may yet become an alert, so it is not clean early."""
        alert, clean = self.limits(test)
        if lower > alert:
            return "alert"
        if test == "inner rim" and share > self.tolerance:
            return "undecided"
        return "clean" if upper < clean and (is_last or share <= alert) else "undecided"

    def growth(self, test: TestName, share: float, lower: float, upper: float) -> float:
        """By what factor the objects must grow for a decision, if the estimate stays as it is."""
        alert, clean = self.limits(test)
        narrower = [
            (share - lower) / (share - alert) if share > alert else math.inf,
            (upper - share) / (clean - share) if share < clean else math.inf,
        ]
        return min(narrower) ** 2

    def limits(self, test: TestName) -> tuple[float, float]:
        """What the lower bound must pass for an alert, and the upper stay under for clean."""
        if test == "inner rim":
            return math.inf, max(WORST_LOSS, self.tolerance)
        if test in WITHOUT_ALERT:
            return math.inf, self.tolerance
        if test == "place":
            return max(WORST_LOSS, self.tolerance), self.tolerance
        if test == "worst backgrounds":
            return max(WORST_LOSS, self.tolerance), max(WORST_LOSS, self.tolerance)
        if test in ("phantom", "rim"):
            # What labels miss of an object, such as its shadow, speaks for it on the control.
            return (self.threshold + self.tolerance) / 2, self.tolerance
        return self.threshold, self.tolerance


def release_check(verdicts: Sequence[Verdict], tolerance: float, failure: str | None) -> None:
    """``failure`` is the fault that left a measurement without verdicts."""
    suspects = [
        verdict
        for verdict in verdicts
        if verdict.status == "undecided"
        and not verdict.is_background
        and any(each > tolerance for each in (verdict.reliance, verdict.loss, verdict.phantom))
    ]
    if failed := alerts_among(verdicts) + suspects:
        raise BiasCheckError("\n".join(map(str, failed)))
    objects = [verdict for verdict in verdicts if not verdict.is_background]
    open_ended = [verdict for verdict in objects if verdict.status != "clean"]
    if 2 * len(open_ended) >= len(objects):
        reasons = failure or " ".join(map(str, open_ended[:8])) or "No labelled object was seen."
        raise BiasCheckError(f"Too few classes could be tested for context bias. {reasons}")
