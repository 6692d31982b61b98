"""Finds the donors on which every object is lost.

A weak class fails on any donor now and then, which hides the few that lack its cue. So a donor on
which nothing was found yet is tried again, with objects that pasting does not harm.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import cycle, islice
from statistics import fmean, median

from ..sampling import ObjectId
from ..sampling.sample import group_by
from .donors import Swap, swap_onto
from .swapper import Swapper

#: A donor has failed once so many objects that the model finds were lost on it, and none kept.
TRIES = 4
#: Foreign donors are suspected if they fail over so many times as often as the controls.
OFTENER = 3
# An object is lost under this share of its class's usual score.
_LOST = 0.2
# One object in so many serves for the retests. The others are left to confirm them.
_SERVING = 8


class Retests:
    """``swaps`` are a class's scored swaps so far. Side 0 is the control, 1 the foreign image."""

    def __init__(
        self, swaps: Sequence[Swap], swapper: Swapper, scenes: Mapping[bytes, Hashable]
    ) -> None:
        self._swaps, self._swapper, self._scenes = list(swaps), swapper, scenes
        found = group_by((s for s in swaps if swapper.is_detected(s.object)), lambda s: s.object)
        best = sorted(found, key=lambda o: -fmean(x for s in found[o] for x in swapper.scores[s]))
        self.objects = best[: max(TRIES, len(best) // _SERVING)]
        self._least = _LOST * median([swapper.originals[each] for each in found] or [0])

    def next_swaps(self, scored: Iterable[Swap]) -> list[Swap]:
        """One more try for each donor in doubt, among them those of further ``scored`` swaps."""
        self._swaps = list(dict.fromkeys([*self._swaps, *scored]))
        sides = [self._by_donor(side).values() for side in (0, 1)]
        doubts = [[own[0] for own in sides[n] if 0 <= self._losses(own, n) < TRIES] for n in (0, 1)]
        count = max(map(len, doubts)) if self.objects else 0
        # The side with fewer doubts is filled up with any of its donors.
        controls, foreigners = (
            [*own, *islice(cycle(self._swaps), count - len(own))] for own in doubts
        )
        start, swaps = len(self._swaps), []
        for number, (control, foreign) in enumerate(
            zip(controls[:count], foreigners, strict=False)
        ):
            tried = {s.object for s in self._swaps if s.spec.foreign == foreign.spec.foreign}
            in_turn = islice(
                cycle(self.objects), start + number, start + number + len(self.objects)
            )
            fresh = (o for o in in_turn if o not in tried and o.image != control.spec.control)
            if pasted := next(fresh, None):
                place = ObjectId(0, control.spec.control, control.spec.replaced, pasted.label)
                swaps.append(swap_onto(pasted, place, foreign.spec.foreign, "background"))
        self._swaps += swaps
        return swaps

    def failed(self, side: int) -> list[Swap]:
        """One swap for each donor that has failed."""
        return [own[0] for own in self._by_donor(side).values() if self._losses(own, side) >= TRIES]

    @property
    def is_suspicious(self) -> bool:
        """Whether foreign donors fail several times as often as controls."""
        control, foreign = (len(self.failed(n)) / max(1, len(self._by_donor(n))) for n in (0, 1))
        return foreign > OFTENER * control

    @property
    def chance(self) -> float:
        """Fisher's test: that so many of the failed scenes would be foreign ones by chance."""
        controls, foreigners = (len({self._scenes[k] for k in self._by_donor(n)}) for n in (0, 1))
        on_controls, on_foreigners = (
            len({self._scenes[_donor(swap, side)] for swap in self.failed(side)}) for side in (0, 1)
        )
        total = on_controls + on_foreigners
        ways = (
            math.comb(controls, n) * math.comb(foreigners, total - n)
            for n in range(on_controls + 1)
        )
        return sum(ways) / math.comb(controls + foreigners, total)

    def _by_donor(self, side: int) -> dict[bytes, list[Swap]]:
        return group_by(filter(self._swapper.has_scores, self._swaps), lambda s: _donor(s, side))

    def _losses(self, swaps: Sequence[Swap], side: int) -> int:
        """How many detected objects were lost on one donor, or -1 if any object was kept."""
        if any(self._swapper.scores[swap][side] >= self._least for swap in swaps):
            return -1
        return len({swap.object for swap in swaps if self._swapper.is_detected(swap.object)})


def _donor(swap: Swap, side: int) -> bytes:
    return swap.spec.foreign if side else swap.spec.control
