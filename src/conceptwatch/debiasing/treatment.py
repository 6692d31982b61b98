"""How strongly a class is treated, from one measurement to the next."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

from ..bias.verdict import Verdict
from .costs import Figures
from .transform import USUAL_RATE

State = Literal["treated", "cured", "backed off"]

_HIGHEST_RATE, _STEP = 0.3, 1.5
# A cured class keeps this much, or its bias would return. Each relapse raises that.
_LOWEST_RATE = 0.1
# More of the score lost, or more false positives, than this is harm. Less of a change is none.
_HARM, _PROGRESS = 0.15, 0.05
# So many measurements have to show harm, or no progress at the highest rate.
_PATIENCE = 3


@dataclass(frozen=True)
class Treatment:
    """``rate`` is the class's share of a batch's images. ``doubts`` counts bad measurements."""

    before: Figures
    now: Figures
    state: State = "treated"
    rate: float = USUAL_RATE
    lowest_rate: float = _LOWEST_RATE
    doubts: int = 0

    def after(self, verdict: Verdict, now: Figures, may_stop: bool) -> Treatment:
        """Once there is a new measurement."""
        # A class that is treated from the start has no figures until it is learned.
        before = now if math.isnan(self.before.reliance) else self.before
        updated = replace(self, before=before, now=now)
        if self.state == "backed off":
            return updated
        is_stuck = verdict.status == "alert" and not now.reliance < self.now.reliance - _PROGRESS
        harm = _harm(before, now)
        # A reliance that fell and then stays is worth keeping low only if that costs nothing.
        is_worth_it = now.reliance <= before.reliance / 2 and harm <= _PROGRESS
        is_bad = harm > _HARM or (is_stuck and self.rate >= _HIGHEST_RATE and not is_worth_it)
        is_healing = harm < _harm(before, self.now) - _PROGRESS
        is_cured = verdict.status == "clean" and harm <= _HARM
        # A model may swing between its bias and false positives, so only a cure ends the count.
        doubts = 0 if is_cured else self.doubts + (is_bad and not is_healing)
        updated = replace(updated, doubts=doubts)
        if doubts >= _PATIENCE and may_stop:
            return replace(updated, state="backed off", rate=0.0)
        if is_cured:
            return replace(updated, state="cured", rate=max(self.lowest_rate, self.rate / _STEP))
        stronger = min(_HIGHEST_RATE, self.rate * _STEP)
        if verdict.status == "alert" and self.state == "cured":
            return replace(updated, state="treated", rate=stronger, lowest_rate=stronger)
        return replace(updated, rate=stronger) if is_stuck and harm <= _HARM else updated

    def message(self, name: str) -> str:
        (reliance, score, false), now = map(_percent, self.before), self.now
        if self.state == "backed off":
            return (
                f"{name} is no longer treated, as the model does not learn to tell it without its "
                f"surroundings: reliance from {reliance} to {_percent(now.reliance)}, score in "
                f"context {score} to {_percent(now.score)}, false positives {false} to "
                f"{_percent(now.false_positives)}. If its context is a fair cue, use exempt=."
            )
        if self.state == "cured":
            return (
                f"{name} no longer needs its surroundings: reliance {_percent(now.reliance)}"
                f"{f', from {reliance}' if self.before.reliance > now.reliance else ''}. To keep "
                f"the bias away, {self.rate:.0%} of the training images are still treated."
            )
        return (
            f"{self.rate:.0%} of the training images now show {name} in other surroundings, or its "
            "surroundings without it."
        )


def _harm(before: Figures, now: Figures) -> float:
    changes = before.score - now.score, now.false_positives - before.false_positives
    return max((each for each in changes if not math.isnan(each)), default=0.0)


def _percent(share: float) -> str:
    return "n/a" if math.isnan(share) else f"{round(100 * share)}%"
