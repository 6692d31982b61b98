"""When a class is decided. The chance of a false alert is shared between all tests and rounds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import BiasCheckError, SetupError
from .verdict import Status, Verdict, alerts_among

RISK = 0.05
FIRST_ROUND = 20
#: With fewer independent images, even a total loss could not be told from chance.
FEWEST_IMAGES = 8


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

    def risks(self, swaps: int, is_last: bool, tests: int) -> tuple[float, float]:
        """The chances that the lower and the upper bound are wrong, in the round of ``swaps``.

        Early rounds get little of the lower bound's. Their noise could reach the threshold at any
        of many validations, while that of late rounds is small beside it.
        """
        rounds = self.rounds
        own = [count for count in rounds if count == swaps or (is_last and count > swaps)]
        lower = sum(count**2 for count in own) / sum(count**2 for count in rounds)
        return RISK * lower / tests, RISK * len(own) / len(rounds)

    def status(self, lower: float, upper: float) -> Status:
        if lower > self.threshold:
            return "alert"
        return "clean" if upper < self.tolerance else "undecided"


def release_check(verdicts: Sequence[Verdict], failure: str | None = None) -> None:
    """``failure`` is the fault that left a measurement without verdicts."""
    if alerts := alerts_among(verdicts):
        raise BiasCheckError("\n".join(map(str, alerts)))
    common = [verdict for verdict in verdicts if verdict.images >= FEWEST_IMAGES]
    untested = [verdict for verdict in common if verdict.status == "not testable"]
    if 2 * len(untested) >= len(common):
        reasons = failure or " ".join(map(str, (untested or verdicts)[:8]))
        raise BiasCheckError(f"Too few classes could be tested for context bias. {reasons}")
