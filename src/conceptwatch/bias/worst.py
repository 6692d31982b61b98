"""Looks for the few foreign backgrounds on which a class fails, which a mean would hide.

Most images that lack a class can have its cue too. Any search finds some bad backgrounds, so the
controls are searched alike, and what is found is confirmed with other objects.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from itertools import cycle

from ..sampling import ObjectId
from .decision import WORST_LOSS
from .donors import DONORS_AN_OBJECT, Donors, Swap, swap_onto
from .retests import OFTENER, Retests
from .swap_test import SwapTest
from .swapper import Swapper

# A donor fails an object that keeps under this share of its score on the other one.
_KEPT = 1 - WORST_LOSS
# A search goes on while one swap in so many fails on the foreign side, and either far more
# often than on the controls, or with at most this chance.
_RAREST, _UNLIKELY = 50, 0.1


class Search:
    """``queue`` has swaps onto the donors that are least like the class's images, these first."""

    def __init__(
        self,
        test: SwapTest,
        found: Sequence[ObjectId],
        donors: Donors,
        swapper: Swapper,
        scenes: Mapping[bytes, Hashable],
    ) -> None:
        self.test, self._swapper, self._scenes = test, swapper, scenes
        controls, foreigners = donors.least_alike(test.label)
        met = {swap.spec.foreign for swap in test.swaps}
        objects, self.queue = cycle(found), []
        for control, foreign in zip(cycle(controls), (k for k in foreigners if k not in met)):
            pasted = next(each for each in objects if each.image != control.image)
            self.queue.append(swap_onto(pasted, control, foreign, "background"))
        self.retests = Retests(list(filter(swapper.has_scores, test.swaps)), swapper, scenes)

    def next_retests(self) -> list[Swap]:
        """One more try for each donor in doubt, also those just met. The caller scores them."""
        return self.retests.next_swaps(filter(self._swapper.has_scores, self.queue))

    def needs_more_donors(self, risk: float) -> bool:
        """Whether either way of counting points to foreign donors, but cannot rule out chance."""
        chances = [self.chance] if self.is_suspicious else []
        chances += [self.retests.chance] if self.retests.is_suspicious else []
        return min(chances, default=0) > risk

    @property
    def is_suspicious(self) -> bool:
        control, foreign = self._failures()
        is_lopsided = foreign > OFTENER * control or _sign_test(control, foreign) <= _UNLIKELY
        return is_lopsided and _RAREST * foreign >= len(self._scored())

    @property
    def chance(self) -> float:
        """That so many of the failures would fall on the foreign side, if the sides were alike."""
        return _sign_test(*self._failures())

    def suspicions(self) -> list[tuple[SwapTest, float]]:
        """A test for each kind of failing donors, with the chance that they are a fluke."""
        found, retests = [], self.retests
        if self.is_suspicious:
            found.append((self._confirmation(self._failed(1), ()), self.chance))
        if retests.chance <= _UNLIKELY:
            found.append((self._confirmation(retests.failed(1), retests.objects), retests.chance))
        return found

    def _confirmation(self, failed: Sequence[Swap], retested: Sequence[ObjectId]) -> SwapTest:
        """The failing foreign donors against as many of the worst controls, with other objects."""
        by_control = sorted(self._scored(), key=lambda swap: self._kept(swap)[0])[: len(failed)]
        used = {*retested, *(swap.object for swap in (*failed, *by_control))}
        candidates = [each for each in self.test.candidates if each not in used]
        places = {each: place for place, each in enumerate(candidates)}

        def swaps_of(found: ObjectId) -> list[Swap]:
            swaps = []
            for turn in range(min(DONORS_AN_OBJECT, len(failed))):
                place = (places[found] + turn) % len(failed)
                worst = by_control[place % len(by_control)].spec
                control = ObjectId(0, worst.control, worst.replaced, found.label)
                swaps.append(swap_onto(found, control, failed[place].spec.foreign, "background"))
            return [swap for swap in swaps if swap.spec.control != found.image]

        return SwapTest("worst backgrounds", self.test.label, candidates, swaps_of)

    def _scored(self) -> list[Swap]:
        own = filter(self._swapper.has_scores, (*self.test.swaps, *self.queue))
        return [swap for swap in own if self._swapper.is_detected(swap.object)]

    def _kept(self, swap: Swap) -> list[float]:
        return [
            score / self._swapper.originals[swap.object] for score in self._swapper.scores[swap]
        ]

    def _failed(self, side: int) -> list[Swap]:
        """The swaps that fail on the control, which is side 0, or on the foreign image."""
        kept = ((swap, self._kept(swap)) for swap in self._scored())
        return [s for s, k in kept if k[1 - side] > _KEPT and k[side] < _KEPT * k[1 - side]]

    def _failures(self) -> tuple[int, int]:
        """How many scenes fail among the controls, and among the foreign images."""
        controls = {self._scenes[swap.spec.control] for swap in self._failed(0)}
        foreigners = {self._scenes[swap.spec.foreign] for swap in self._failed(1)}
        return len(controls), len(foreigners)


def _sign_test(control: int, foreign: int) -> float:
    total = control + foreign
    return float(sum(math.comb(total, n) for n in range(control + 1)) / 2**total)
