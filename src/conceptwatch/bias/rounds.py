"""Tests every class in rounds, and spends further swaps only on those still undecided."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import zip_longest

import numpy as np

from ..functional.reliance import clustered_bounds
from ..metrics import ContextReliance
from ..sampling import ObjectId, by_image
from ..tasks.names import ClassNames
from .decision import FEWEST_IMAGES, FIRST_ROUND, Criteria
from .donors import Donors, Swap
from .neighbours import surroundings
from .swapper import Swapper
from .verdict import Verdict

NEIGHBOURS_A_CLASS = 2
# A class counts as learned once the model finds this share of its objects.
_LEARNED = 0.25
# If the controls keep less of the original score, the swap measures its own seams.
_CONTROL_KEEPS = 0.25
_FEW_NEIGHBOURS = "nearly every image contains it, and too few have a neighbour to replace"


@dataclass
class SwapTest:
    """One class against foreign backgrounds, or against one ``neighbour``."""

    label: int
    neighbour: int | None
    candidates: Sequence[ObjectId]
    swaps_of: Callable[[ObjectId], list[Swap]]
    swaps: list[Swap] = field(default_factory=list)
    result: Verdict | None = None
    obstacle: str = ""
    finished: bool = False


class BiasTest:
    """``decisive`` has, for each class with figures, the test that gave its verdict."""

    def __init__(self, swapper: Swapper, criteria: Criteria, names: ClassNames, seed: int) -> None:
        self._swapper, self._sample = swapper, swapper.sample
        self._criteria, self._names, self._donors = criteria, names, Donors(swapper.sample, seed)
        self._obstacles: dict[int, str] = {}
        self.decisive: dict[int, SwapTest] = {}

    def verdicts(self) -> list[Verdict]:
        """One for each labelled class."""
        planned = self._plan(self._common_labels())
        running = [test for own in planned.values() for test in own]
        count = len(running)
        for swaps in self._criteria.rounds:
            self._find(running, swaps)
            queues = [self._queue(test, swaps) for test in running]
            self._swapper.score_swaps(swap for queue in queues for swap in queue[:swaps])
            for test, queue in zip(running, queues, strict=True):
                has_more = len(queue) > swaps or self._unseen(test)
                is_last = swaps == self._criteria.max_swaps or not has_more
                self._judge(test, queue[:swaps], self._criteria.risks(swaps, is_last, count))
                test.finished |= is_last
            running = [test for test in running if not test.finished]
        return [self._verdict(label, planned.get(label, [])) for label in self._sample.objects]

    def _common_labels(self) -> list[int]:
        for label, objects in self._sample.objects.items():
            if (count := len(by_image(objects))) < FEWEST_IMAGES:
                reason = f"it is in {count} of the sampled images, and {FEWEST_IMAGES} are needed"
                self._obstacles[label] = reason
        return [label for label in self._sample.objects if label not in self._obstacles]

    def _plan(self, labels: Sequence[int]) -> dict[int, list[SwapTest]]:
        swaps_of = cache(self._donors.background_swaps)
        tests = [SwapTest(k, None, self._sample.objects[k], swaps_of) for k in labels]
        self._find(tests, FIRST_ROUND)
        tests = [test for test in tests if self._is_learned(test)]
        everywhere = [test for test in tests if self._donors.is_everywhere(test.label)]
        found = self._sample.ranks.map(self._neighbours, everywhere, "Finding neighbours")
        neighbours = {test.label: near for test, near in zip(everywhere, found, strict=True)}
        planned = {test.label: [test] for test in tests}
        for label, near in neighbours.items():
            planned[label] = [self._against(label, other, neighbours) for other in near]
            if not near:
                reason = "nearly every image contains it, and no other class is often beside it"
                self._obstacles[label] = reason
        return planned

    def _is_learned(self, test: SwapTest) -> bool:
        found, seen = self._found(test), len(test.candidates) - len(self._unseen(test))
        if len(found) < _LEARNED * seen:
            self._obstacles[test.label] = f"the model finds only {len(found)} of {seen} objects"
        elif (count := len(by_image(found))) < FEWEST_IMAGES:
            reason = f"the model finds it in {count} images, and {FEWEST_IMAGES} are needed"
            self._obstacles[test.label] = reason
        return test.label not in self._obstacles

    def _neighbours(self, test: SwapTest) -> list[int]:
        """The classes that are most often in touch with this one."""
        contact: dict[int, float] = {}
        images: Counter[int] = Counter()
        for image, objects in by_image(self._found(test)[:FIRST_ROUND]).items():
            annotation = self._sample.store.annotation(image)
            for label, share in surroundings(
                annotation, annotation.region(objects[0].slot)
            ).items():
                contact[label] = contact.get(label, 0) + share
                images[label] += label != test.label
        common = [label for label in sorted(images) if 2 * images[label] >= FEWEST_IMAGES]
        return sorted(common, key=lambda label: -contact[label])[:NEIGHBOURS_A_CLASS]

    def _against(self, label: int, neighbour: int, all_tests: Mapping[int, list[int]]) -> SwapTest:
        # Classes with the same neighbour share their swaps, if anything is left to fill the hole.
        spared = frozenset(other for other, near in all_tests.items() if neighbour in near)
        if len(self._donors.with_others(spared | {neighbour})) <= FEWEST_IMAGES:
            spared = frozenset([label])
        info = self._sample.info
        candidates = [o for o in self._sample.objects[label] if neighbour in info[o.image].classes]
        swaps_of = partial(self._donors.neighbour_swaps, neighbour=neighbour, spared=spared)
        return SwapTest(label, neighbour, candidates, cache(swaps_of))

    def _found(self, test: SwapTest) -> list[ObjectId]:
        return list(filter(self._swapper.is_detected, test.candidates))

    def _unseen(self, test: SwapTest) -> list[ObjectId]:
        return [each for each in test.candidates if each not in self._swapper.originals]

    def _find(self, tests: Sequence[SwapTest], count: int) -> None:
        """Look at objects until each test has ``count`` that the model finds, or none are left."""
        while wanted := [
            each
            for test in tests
            if not self._is_hopeless(test)
            for each in self._unseen(test)[: max(0, count - len(self._found(test)))]
        ]:
            self._swapper.score_originals(wanted)

    def _is_hopeless(self, test: SwapTest) -> bool:
        """Whether the model found so few of a round's objects that it has not learned the class."""
        seen = len(test.candidates) - len(self._unseen(test))
        return seen >= FIRST_ROUND and len(self._found(test)) < seen * _LEARNED / 4

    def _queue(self, test: SwapTest, count: int) -> list[Swap]:
        """Every object has a first donor before any has a second. Earlier swaps stay."""
        by_object = map(test.swaps_of, self._found(test)[: count + 1])
        in_turn = (swap for turn in zip_longest(*by_object) for swap in turn if swap)
        return list(dict.fromkeys([*test.swaps, *in_turn]))

    def _judge(self, test: SwapTest, swaps: list[Swap], risks: tuple[float, float]) -> None:
        test.swaps = [swap for swap in swaps if np.isfinite(self._swapper.scores[swap]).all()]
        test.result, test.finished = None, True
        objects = {swap.object for swap in test.swaps}
        if len(by_image(objects)) < FEWEST_IMAGES:
            not_finite = "the model's scores on the swapped images are NaN or infinite"
            test.obstacle = not_finite if test.neighbour is None else _FEW_NEIGHBOURS
            return
        table = self._swapper.table(test.swaps)
        if (kept := float(table.control.sum() / table.original.sum())) < _CONTROL_KEEPS:
            test.obstacle = f"pasting alone costs {1 - kept:.0%} of its score"
            return
        reliance = ContextReliance(sync_on_compute=False)
        reliance.update(table)
        pairs = np.array([self._swapper.scores[swap] for swap in test.swaps])
        keys = ((spec.source, spec.control, spec.foreign) for _, spec in test.swaps)
        lower, upper = clustered_bounds(pairs, list(zip(*keys, strict=True)), risks)
        test.result = replace(
            self._blank_verdict(test.label),
            status=self._criteria.status(lower, upper),
            reliance=float(reliance.compute()),
            lower=lower,
            upper=upper,
            objects=len(objects),
            swaps=len(test.swaps),
        )
        test.finished = test.result.status != "undecided"

    def _verdict(self, label: int, tests: Sequence[SwapTest]) -> Verdict:
        results = [(test.result, test) for test in tests if test.result is not None]
        if not results:
            reason = tests[0].obstacle if tests else self._obstacles[label]
            return replace(self._blank_verdict(label), reason=reason)
        order = ("alert", "undecided", "clean")
        results.sort(key=lambda pair: (order.index(pair[0].status), -pair[0].reliance))
        verdict, self.decisive[label] = results[0]
        neighbours = tuple(self._names[t.neighbour] for _, t in results if t.neighbour is not None)
        verdict = replace(verdict, neighbours=neighbours)
        for other in tests:
            if verdict.status == "clean" and other.obstacle not in ("", _FEW_NEIGHBOURS):
                assert other.neighbour is not None
                reason = f"against {self._names[other.neighbour]}, {other.obstacle}"
                return replace(verdict, status="undecided", reason=reason)
        if verdict.status != "undecided":
            return verdict
        needs = (
            "a higher max_swaps" if verdict.swaps == self._criteria.max_swaps else "more objects"
        )
        return replace(verdict, reason=f"a decision needs {needs}")

    def _blank_verdict(self, label: int) -> Verdict:
        images = len(by_image(self._sample.objects[label]))
        return Verdict(label, self._names[label], "not testable", images=images)
