"""What a validation may spend, counted in forward passes of one image so that results repeat."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ..tasks.bank import Bank, Pick


@dataclass
class Purse:
    """``limit`` is for this validation. ``steady`` is the same at each, so curves compare."""

    limit: float = math.inf
    steady: float = math.inf
    spent: float = 0.0

    @property
    def left(self) -> float:
        return self.limit - self.spent

    @contextmanager
    def part(self, share: float) -> Iterator[Purse]:
        """A share of what is left. If that is overspent, the rest can still be spent too."""
        part = Purse(self.left * share)
        yield part
        self.spent += part.spent
        if part.limit > 0:
            self.limit += max(0.0, -part.left)


@dataclass(frozen=True)
class Price:
    """The passes that an image takes, and each of its objects."""

    image: float
    each: float

    def of(self, picks: Collection[Pick]) -> float:
        return self.image * len({pick.image for pick in picks}) + self.each * len(picks)


#: A record, the denominators and the valid pixels' shares; then one pass down and one up.
CONTEXT_SCORES = Price(3.5, 2)
RELEVANCE = Price(2.5, 1)
#: One concept's heatmap, and one variant of a flip, each run half of the network on average.
HALF_A_PASS = 0.5
_FEWEST_A_CLASS = 3


def affordable_picks(
    bank: Bank, most: int, price: Price, passes: float, order: Sequence[int], needed: int = 1
) -> list[Pick]:
    """As many objects of each class as ``passes`` pay for, up to ``most``.

    If that is too few, only the first classes of ``order`` get some, and ``needed`` always do.
    """
    for count in range(most, _FEWEST_A_CLASS - 1, -1):
        if price.of(picks := bank.first(count)) <= passes:
            return picks
    picks = []
    for place, label in enumerate(order):
        more = picks + bank.picks[label][:_FEWEST_A_CLASS]
        if place >= needed and price.of(more) > passes:
            break
        picks = more
    return picks
