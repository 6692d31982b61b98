"""One test of one class: its swaps, and what they show."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..functional.reliance import SwapScores, clustered_bounds
from ..metrics import ContextReliance
from ..sampling import ObjectId, by_image
from .decision import FEWEST_IMAGES, Criteria
from .donors import Swap
from .swapper import Swapper
from .swaps import WITHOUT_CONTROL
from .verdict import Status, TestName

# If the controls keep less of the original score, the swap measures its own seams.
_CONTROL_KEEPS = 0.25
# From so many swaps on, a test ends if it would need so many times the swaps that it may have.
_STEADY, _FAR_OFF = 160, 4
_NOT_FINITE = "the model's scores on the swapped images are NaN or infinite"
_TOO_FEW: dict[TestName, str] = {
    "neighbour": "nearly every image contains it, and too few have a neighbour to replace",
    "synthetic": "nearly every image contains it, and the model sees it in synthetic backgrounds",
}


@dataclass
class SwapTest:
    """``swaps_of`` gives the swaps of each of the ``candidates``. The rest is what they showed.

    Attributes:
        status: ``"not testable"`` if too few swaps could be made.
        share: the figure that the test is about, with its bounds in ``lower`` and ``upper``.
        loss: the share of its original score that the class loses on the foreign images.
        pasting_cost: the same on the controls.
        obstacle: what stands in the way of a decision, other than too few objects.
        is_for_alert: whether the class cannot be clean anyway, so that only an alert matters.
        may_lack_edge: whether only the upper bound of ``loss`` keeps it from being clean.
        objects_needed: how many more would probably bring a decision.
    """

    name: TestName
    label: int
    candidates: Sequence[ObjectId]
    swaps_of: Callable[[ObjectId], list[Swap]]
    neighbour: int | None = None
    is_for_alert: bool = False
    swaps: list[Swap] = field(default_factory=list)
    status: Status = "not testable"
    share: float = math.nan
    lower: float = math.nan
    upper: float = math.nan
    loss: float = math.nan
    pasting_cost: float = math.nan
    obstacle: str = ""
    objects_needed: int | None = None
    may_lack_edge: bool = False
    finished: bool = False

    @property
    def objects(self) -> int:
        return len({swap.object for swap in self.swaps})

    def judge(
        self,
        swaps: Sequence[Swap],
        swapper: Swapper,
        scenes: Mapping[bytes, Hashable],
        criteria: Criteria,
        risks: tuple[float, float],
        is_last: bool,
    ) -> None:
        """Set the figures and the status from these swaps, which have their scores."""
        self.swaps = [swap for swap in swaps if swapper.has_scores(swap)]
        self.share = self.lower = self.upper = math.nan
        self.obstacle, self.objects_needed, self.finished = "", None, True
        self.may_lack_edge = False
        if len(by_image(swap.object for swap in self.swaps)) < FEWEST_IMAGES:
            self.status, self.obstacle = "not testable", _TOO_FEW.get(self.name, _NOT_FINITE)
            self.finished = is_last or self.name != "synthetic"
            return
        table = swapper.table(self.swaps)
        if not table.original.sum() > 0:
            self.status, self.obstacle = "undecided", "the model finds none of the swapped objects"
            self.finished = is_last
            return
        self.loss = 1 - float(table.foreign.sum() / table.original.sum())
        self.pasting_cost = 1 - float(table.control.sum() / table.original.sum())
        has_control = self.name not in ("phantom", *WITHOUT_CONTROL)
        if has_control and self.pasting_cost > 1 - _CONTROL_KEEPS:
            self.status, self.obstacle = "undecided", self._cost_of_pasting()
            return

        images = self._images()
        groups = [[scenes.get(key, key) for key in side] for side in images]
        compared = self._compared(table)
        reliance = ContextReliance(sync_on_compute=False)
        reliance.update(compared)
        self.share = float(reliance.compute())
        pairs = np.stack([compared.control, compared.foreign], 1).astype(float)
        self.lower, self.upper = clustered_bounds(pairs, images, risks, groups)
        self.status = criteria.status(self.name, self.share, self.lower, self.upper, is_last)
        if self.status == "undecided":
            self._need(criteria.growth(self.name, self.share, self.lower, self.upper))
        elif self.status == "clean" and self.name == "background":
            pairs = np.stack([table.original, table.foreign], 1).astype(float)
            self._require_original_score(clustered_bounds(pairs, images, risks, groups), criteria)
        self.finished = is_last or self.status != "undecided" or self._is_futile(criteria)

    def _is_futile(self, criteria: Criteria) -> bool:
        """Whether all the swaps that are allowed would hardly bring a decision."""
        if self.is_for_alert and self.share <= criteria.limits(self.name)[0]:
            return True
        if self.name in ("inner rim", "margin") and self.lower > criteria.tolerance:
            return True
        if self.obstacle:
            return self.loss > 1.5 * criteria.tolerance
        growth = 1 + (self.objects_needed or math.inf) / self.objects
        is_steady = len(self.swaps) >= _STEADY
        return is_steady and growth * len(self.swaps) > _FAR_OFF * criteria.max_swaps

    def _compared(self, table: SwapScores) -> SwapScores:
        """With the two scores whose ratio the test is about as ``control`` and ``foreign``."""
        original, control, foreign = table.original, table.control, table.foreign
        if self.name in WITHOUT_CONTROL:
            control = original
        elif self.name == "phantom":
            # What the surroundings add, taken from the original, makes the share a loss.
            control, foreign = original, (original - control + foreign).clamp(min=0)
        return SwapScores(table.images, table.labels, original, control, foreign)

    def _images(self) -> list[list[bytes]]:
        """The images that were drawn by chance: each swap's source, and its donors."""
        specs = [swap.spec for swap in self.swaps]
        sources, foreigners = [s.source for s in specs], [s.foreign for s in specs]
        if self.name in ("worst backgrounds", "synthetic"):
            return [sources]
        if self.name in ("phantom", "place"):
            return [sources, foreigners]
        return [sources, [spec.control for spec in specs], foreigners]

    def _require_original_score(self, bounds: tuple[float, float], criteria: Criteria) -> None:
        """A cue that the paste takes away on both sides leaves the ratio at 0."""
        if bounds[1] < criteria.tolerance:
            return
        self.status = "undecided"
        if self.loss >= criteria.tolerance:
            self.obstacle = self._cost_of_pasting()
        else:
            self.may_lack_edge = self.share <= criteria.threshold
            self._need(((bounds[1] - self.loss) / (criteria.tolerance - self.loss)) ** 2)

    def _need(self, growth: float) -> None:
        if math.isfinite(growth):
            self.objects_needed = max(1, math.ceil(self.objects * (growth - 1)))

    def _cost_of_pasting(self) -> str:
        return f"pasting alone costs {self.pasting_cost:.0%} of its score"
