"""Tests every class in rounds, and spends further swaps only on those still undecided."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest

import numpy as np

from ..tasks.bank import Pick
from ..tasks.names import ClassNames
from .decision import FEWEST_IMAGES, FIRST_ROUND, Criteria, Estimate, estimate
from .trials import Bench, Stage, Trial
from .turns import SIGHTING, SWAP, USUAL_SWAPS, Turns
from .verdict import Status, Verdict

NEIGHBOURS_A_CLASS = 2
# A class counts as learned once the model finds this share of its objects.
_LEARNED = 0.25
# If the controls keep less of the original score, the swap measures its own seams.
_CONTROL_KEEPS = 0.25
# A class that shares all but this much of its swaps with others is always tested with them.
_BARGAIN = 0.25
_WAITS = "classes take turns during training, and its turn has not come"
_FEW_NEIGHBOURS = "nearly every image contains it, and too few have a neighbour to replace"


@dataclass
class SwapTest:
    """One class against foreign backgrounds, or against one ``neighbour``."""

    label: int
    neighbour: int | None
    trials_of: Callable[[Pick], list[Trial]]
    trials: list[Trial] = field(default_factory=list)
    result: Estimate | None = None
    obstacle: str = ""
    finished: bool = False

    @property
    def reliance(self) -> float:
        return -math.inf if self.result is None else self.result.reliance


class Audit:
    """``tests`` has, for each class that could be tested, the test that gave its verdict."""

    def __init__(self, bench: Bench, criteria: Criteria, names: ClassNames, turns: Turns) -> None:
        self._bench, self._bank = bench, bench.study.bank
        self._criteria, self._names, self._turns = criteria, names, turns
        self._obstacles: dict[int, str] = {}
        self._planned: dict[int, list[SwapTest]] = {}
        self.tests: dict[int, SwapTest] = {}

    def verdicts(self) -> tuple[list[Verdict], list[Verdict]]:
        """Those of the classes that had their turn, and placeholders for those that wait."""
        labels = self._common_labels()
        tests = self._first_round(labels)
        # The risk is shared with the classes that wait, so that taking turns adds no false alerts.
        count = sum(len(self._planned.get(label, [None])) for label in labels)
        running = tests
        for swaps in self._criteria.rounds:
            if swaps > FIRST_ROUND:
                running = self._continued([test for test in running if not test.finished], swaps)
            self._find(running, swaps)
            queues = [self._queue(test, swaps) for test in running]
            self._bench.run([trial for queue in queues for trial in queue[:swaps]])
            for test, queue in zip(running, queues, strict=True):
                has_more = len(queue) > swaps or self._unseen(test)
                is_last = swaps == self._criteria.max_swaps or not has_more
                self._judge(test, queue[:swaps], self._criteria.risks(swaps, is_last, count))
                test.finished |= is_last
        served = self._obstacles.keys() | {test.label for test in tests}
        return (
            [self._verdict(label, self._planned.get(label, [])) for label in sorted(served)],
            [self._without_figures(k, "undecided", _WAITS) for k in labels if k not in served],
        )

    def _common_labels(self) -> list[int]:
        for label, picks in self._bank.picks.items():
            if (count := _images(picks)) < FEWEST_IMAGES:
                reason = f"it is in {count} of the sampled images, and {FEWEST_IMAGES} are needed"
                self._obstacles[label] = reason
        return [label for label in self._turns.order if label not in self._obstacles]

    def _first_round(self, labels: Sequence[int]) -> list[SwapTest]:
        """The tests of as many classes as the purse pays for, and of one if it is not empty."""
        purse, usual = self._bench.purse, FIRST_ROUND * (SIGHTING + SWAP)
        others = [label for label in labels if label not in self._turns.needed]
        needed = {*self._turns.needed, *(others[:1] if purse.left > 0 else ())}
        if purse.left >= usual * len(labels):
            self._plan(labels)
        tests: list[SwapTest] = []
        stages: set[Stage] = set()
        for label in sorted(labels, key=lambda label: label not in others):
            left = purse.left - SWAP * len(stages)
            if label not in self._planned and (label in needed or left >= usual):
                # Classes that are everywhere share their images and swaps.
                everywhere = [other for other in labels if self._bench.is_everywhere(other)]
                self._plan(everywhere if label in everywhere else [label])
            own = self._planned.get(label, [])
            more = {t.stage for test in own for t in self._queue(test, FIRST_ROUND)[:FIRST_ROUND]}
            is_bargain = len(more - stages) <= _BARGAIN * len(more)
            if label in needed or is_bargain or SWAP * len(stages | more) <= purse.left:
                tests, stages = tests + own, stages | more
        return tests

    def _continued(self, tests: Sequence[SwapTest], swaps: int) -> list[SwapTest]:
        """The undecided tests that get another round, the most suspicious first."""
        left, chosen = self._bench.purse.left, []
        suspicious = (self._criteria.threshold + self._criteria.tolerance) / 2
        for test in sorted(tests, key=lambda test: -test.reliance):
            leads = test is max(self._planned[test.label], key=lambda other: other.reliance)
            presses = test.reliance > suspicious or (leads and test.label in self._turns.held)
            price = (swaps - len(test.trials)) * (SIGHTING + SWAP)
            if (
                price <= left
                or test.label in self._turns.needed
                or (presses and swaps <= USUAL_SWAPS)
            ):
                chosen.append(test)
                left -= price
        return chosen

    def _plan(self, labels: Sequence[int]) -> None:
        tests = [SwapTest(label, None, self._bench.background_trials) for label in sorted(labels)]
        self._find(tests, FIRST_ROUND)
        tests = [test for test in tests if self._is_learned(test)]
        everywhere = [test for test in tests if self._bench.is_everywhere(test.label)]
        neighbours = {test.label: self._neighbours(test) for test in everywhere}
        self._planned |= {label: [] for label in labels} | {test.label: [test] for test in tests}
        for label, near in neighbours.items():
            self._planned[label] = [self._against(label, other, neighbours) for other in near]

    def _is_learned(self, test: SwapTest) -> bool:
        found = self._found(test)
        seen = [pick for pick in self._candidates(test) if pick in self._bench.sightings]
        if len(found) < _LEARNED * len(seen):
            reason = f"the model finds only {len(found)} of {len(seen)} objects"
            self._obstacles[test.label] = reason
        elif (count := _images(found)) < FEWEST_IMAGES:
            reason = f"the model finds it in {count} images, and {FEWEST_IMAGES} are needed"
            self._obstacles[test.label] = reason
        return test.label not in self._obstacles

    def _neighbours(self, test: SwapTest) -> list[int]:
        contact: dict[int, float] = {}
        images: Counter[int] = Counter()
        for pick in {pick.image: pick for pick in self._found(test)[:FIRST_ROUND]}.values():
            for label, share in self._bench.sightings[pick].touching.items():
                contact[label] = contact.get(label, 0) + share
                images[label] += 1
        common = [label for label in sorted(images) if 2 * images[label] >= FEWEST_IMAGES]
        if not common:
            reason = "nearly every image contains it, and no other class is often beside it"
            self._obstacles[test.label] = reason
        return sorted(common, key=lambda label: -contact[label])[:NEIGHBOURS_A_CLASS]

    def _against(self, label: int, neighbour: int, all_tests: Mapping[int, list[int]]) -> SwapTest:
        # Classes with the same neighbour share their swaps, if anything is left to fill the hole.
        spared = frozenset(other for other, near in all_tests.items() if neighbour in near)
        if len(self._bank.with_others(spared | {neighbour})) <= FEWEST_IMAGES:
            spared = frozenset([label])
        trials_of = partial(self._bench.neighbour_trials, neighbour=neighbour, spared=spared)
        return SwapTest(label, neighbour, trials_of)

    def _candidates(self, test: SwapTest) -> list[Pick]:
        picks = self._bank.picks[test.label]
        if test.neighbour is None:
            return picks
        return [pick for pick in picks if test.neighbour in self._bank.labels_in(pick.image)]

    def _found(self, test: SwapTest) -> list[Pick]:
        seen = self._bench.sightings
        return [pick for pick in self._candidates(test) if pick in seen and seen[pick].recognised]

    def _unseen(self, test: SwapTest) -> list[Pick]:
        return [pick for pick in self._candidates(test) if pick not in self._bench.sightings]

    def _find(self, tests: Sequence[SwapTest], count: int) -> None:
        """Look at objects until each test has ``count`` that the model finds, or none are left."""
        while wanted := [
            pick
            for test in tests
            if not self._is_hopeless(test)
            for pick in self._unseen(test)[: max(0, count - len(self._found(test)))]
        ]:
            self._bench.look_at(wanted)

    def _is_hopeless(self, test: SwapTest) -> bool:
        """Whether the model found so few of a round's objects that it has not learned the class."""
        seen = len(self._candidates(test)) - len(self._unseen(test))
        return seen >= FIRST_ROUND and len(self._found(test)) < seen * _LEARNED / 4

    def _queue(self, test: SwapTest, swaps: int) -> list[Trial]:
        """Every object has a first donor before any has a second. Earlier swaps stay."""
        by_object = map(test.trials_of, self._found(test)[: swaps + 1])
        in_turn = (trial for turn in zip_longest(*by_object) for trial in turn if trial)
        return list(dict.fromkeys([*test.trials, *in_turn]))

    def _judge(self, test: SwapTest, trials: list[Trial], risks: tuple[float, float]) -> None:
        scores = self._bench.scores
        test.trials = [trial for trial in trials if np.isfinite(scores[trial]).all()]
        test.result, test.finished = None, True
        if _images([trial.pick for trial in test.trials]) < FEWEST_IMAGES:
            not_finite = "the model's scores on the swapped images are NaN or infinite"
            test.obstacle = not_finite if test.neighbour is None else _FEW_NEIGHBOURS
            return
        pairs = np.array([scores[trial] for trial in test.trials])
        original = sum(self._bench.sightings[trial.pick].score for trial in test.trials)
        if (kept := pairs[:, 0].sum() / original) < _CONTROL_KEEPS:
            test.obstacle = f"pasting alone costs {1 - kept:.0%} of its score"
            return
        stages = [trial.stage for trial in test.trials]
        groups = list(zip(*((s.source, s.control, s.foreign) for s in stages), strict=True))
        test.result = estimate(pairs, groups, risks, self._criteria)
        test.finished = test.result.status != "undecided"

    def _verdict(self, label: int, tests: Sequence[SwapTest]) -> Verdict:
        name, images = self._names[label], _images(self._bank.picks[label])
        results = [(test.result, test) for test in tests if test.result is not None]
        if not results:
            reason = tests[0].obstacle if tests else self._obstacles[label]
            return self._without_figures(label, "not testable", reason)
        order = ("alert", "undecided", "clean")
        results.sort(key=lambda pair: (order.index(pair[0].status), -pair[0].reliance))
        result, test = results[0]
        self.tests[label] = test
        neighbours = tuple(self._names[t.neighbour] for _, t in results if t.neighbour is not None)
        verdict = Verdict(
            label,
            name,
            **vars(result),
            images=images,
            objects=len({trial.pick for trial in test.trials}),
            swaps=len(test.trials),
            neighbours=neighbours,
        )
        for other in tests:
            if result.status == "clean" and other.obstacle not in ("", _FEW_NEIGHBOURS):
                assert other.neighbour is not None
                reason = f"against {self._names[other.neighbour]}, {other.obstacle}"
                return replace(verdict, status="undecided", reason=reason)
        if result.status != "undecided":
            return verdict
        is_capped = len(test.trials) == self._criteria.max_swaps
        needs = "a higher max_swaps" if is_capped else "more objects"
        needs = needs if test.finished else "a higher budget, or trainer.validate"
        return replace(verdict, reason=f"a decision needs {needs}")

    def _without_figures(self, label: int, status: Status, reason: str) -> Verdict:
        images = _images(self._bank.picks[label])
        return Verdict(label, self._names[label], status, images=images, reason=reason)


def _images(picks: Sequence[Pick]) -> int:
    return len({pick.image for pick in picks})
