"""Tests every class in rounds, and spends further swaps only on those still undecided."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import zip_longest

from ..sampling import ObjectId, by_image
from ..sampling.groups import scenes_of
from ..tasks.names import ClassNames
from .combining import combine
from .decision import FEWEST_GROUPS, FEWEST_IMAGES, FIRST_ROUND, RISK, Criteria
from .donors import Donors, Swap
from .neighbours import surroundings
from .retests import TRIES
from .swap_test import SwapTest
from .swapper import Swapper
from .swaps import margin
from .verdict import Verdict
from .worst import Search

NEIGHBOURS_A_CLASS = 2
# A class counts as learned once the model finds this share of its objects.
_LEARNED = 0.25


class BiasTest:
    """For the sample of one data loader. ``tests`` has each class's, once it has its verdict."""

    def __init__(self, swapper: Swapper, criteria: Criteria, names: ClassNames, seed: int) -> None:
        self.swapper, self._sample = swapper, swapper.sample
        self._criteria, self._names, self._donors = criteria, names, Donors(swapper.sample, seed)
        self._scenes = scenes_of(self._sample.info)
        self._obstacles: dict[int, str] = {}
        self.tests: dict[int, list[SwapTest]] = {}

    def verdicts(self) -> list[Verdict]:
        """One for each labelled class."""
        self.tests = self._plan(self._common_labels())
        self._run([test for own in self.tests.values() for test in own])
        self._retry_with_margin([own[0] for own in self.tests.values()])
        # What follows looks for the biases that a mean over pasted objects cannot show.
        quiet = [
            own[0]
            for own in self.tests.values()
            if own[0].name == "background" and own[0].status in ("clean", "undecided")
        ]
        swaps_of = cache(partial(self._donors.object_swaps, kind="rim"))
        self._add([SwapTest("rim", test.label, test.candidates, swaps_of) for test in quiet])
        self._search([t for t in quiet if self.tests[t.label][-1].status != "alert"])
        # A cue that clings to an object may have been pasted along with it.
        swaps_of = cache(partial(self._donors.object_swaps, kind="inner rim"))
        boxed = [
            t for t in quiet if self._has_only_boxes(t) and self._verdict(t.label).status == "clean"
        ]
        self._add([SwapTest("inner rim", test.label, test.candidates, swaps_of) for test in boxed])
        return list(map(self._verdict, self._sample.objects))

    def _retry_with_margin(self, tests: Sequence[SwapTest]) -> None:
        """A paste costs score if the labels miss the object's edge, and that is no bias."""
        swaps_of = cache(partial(self._donors.object_swaps, kind="margin"))
        info = self._sample.info
        tests = [t for t in tests if t.may_lack_edge and margin(info[t.candidates[0].image].size)]
        retries = [SwapTest("margin", test.label, test.candidates, swaps_of) for test in tests]
        self._run(retries)
        for test, retry in zip(tests, retries, strict=True):
            if retry.status == "clean":
                test.status = "clean"

    def _has_only_boxes(self, test: SwapTest) -> bool:
        first = test.candidates[:FIRST_ROUND]
        return any(self.swapper.annotation(o.image).outlines[o.slot] is None for o in first)

    def _add(self, tests: Sequence[SwapTest]) -> None:
        for test in tests:
            test.is_for_alert = self.tests[test.label][0].status != "clean"
            self.tests[test.label].append(test)
        self._run(tests)

    def _run(self, tests: Sequence[SwapTest]) -> None:
        running, last_rounds = tests, []
        for swaps in self._criteria.rounds:
            running = [test for test in running if not test.finished]
            self.swapper.score_originals(
                {o for t in running for o in t.candidates[:swaps]} - self.swapper.originals.keys()
            )
            queues = [self._queue(test, swaps) for test in running]
            self.swapper.score_swaps(swap for queue in queues for swap in queue[:swaps])
            alerts = self._count_alerts()
            for test, queue in zip(running, queues, strict=True):
                has_more = max(len(queue), len(test.candidates)) > swaps
                is_last = swaps == self._criteria.max_swaps or not has_more
                self._judge(test, queue[:swaps], swaps, is_last, alerts)
                if test.finished:
                    last_rounds.append((test, queue[:swaps], swaps, is_last))
        # Each alert leaves more of the risk to the other classes, also to those that ended sooner.
        alerts = 0
        while alerts < (alerts := self._count_alerts()):
            for test, queue, swaps, is_last in last_rounds:
                if test.status == "undecided" and test.share > self._criteria.threshold:
                    self._judge(test, queue, swaps, is_last, alerts)

    def _judge(
        self, test: SwapTest, swaps: Sequence[Swap], count: int, is_last: bool, alerts: int
    ) -> None:
        risks = self._criteria.risks(count, is_last, len(self.tests), alerts)
        test.judge(swaps, self.swapper, self._scenes, self._criteria, risks, is_last)

    def _count_alerts(self) -> int:
        return sum(any(test.status == "alert" for test in own) for own in self.tests.values())

    def _search(self, tests: Sequence[SwapTest]) -> None:
        shared = self._donors, self.swapper, self._scenes
        searches = running = [Search(test, self._found(test), *shared) for test in tests]
        # Each class has two ways to find failing donors.
        risk = RISK / max(1, 2 * len(self.tests))
        for swaps in self._criteria.rounds:
            self.swapper.score_swaps(swap for each in running for swap in each.queue[:swaps])
            for _ in range(TRIES):
                self.swapper.score_swaps(swap for each in running for swap in each.next_retests())
            running = [each for each in running if each.needs_more_donors(risk)]
        suspicions = [suspicion for each in searches for suspicion in each.suspicions()]
        self._add([test for test, _ in suspicions])
        for test, chance in suspicions:
            if test.status == "alert" and chance > risk:
                test.status = "undecided"
                test.obstacle = (
                    f"it loses {test.share:.0%} on a few backgrounds, too few to rule out chance; "
                    "a decision needs more varied images that lack it"
                )
            elif test.status == "not testable" and chance <= risk:
                test.status = "undecided"
                test.obstacle = "it fails on a few backgrounds; to confirm that needs more objects"
            elif test.status == "clean" and chance <= risk and test.loss > self._criteria.tolerance:
                # The worst controls cost score too, so the ratio can hide a partial loss.
                test.status = "undecided"
                test.obstacle = (
                    f"it loses {test.loss:.0%} of its original score on a few backgrounds; a "
                    "decision needs more images like those"
                )

    def _common_labels(self) -> list[int]:
        for label, objects in self._sample.objects.items():
            images = by_image(objects)
            groups = {self._sample.info[key].group for key in images}
            if len(images) < FEWEST_IMAGES:
                self._obstacles[label] = (
                    f"it is in {len(images)} of the sampled images, and {FEWEST_IMAGES} are needed"
                )
            elif None not in groups and len(groups) < FEWEST_GROUPS:
                reason = f"it is in {len(groups)} of the groups, and {FEWEST_GROUPS} are needed"
                self._obstacles[label] = reason
        return [label for label in self._sample.objects if label not in self._obstacles]

    def _plan(self, labels: Sequence[int]) -> dict[int, list[SwapTest]]:
        donors, objects = self._donors, self._sample.objects
        swaps_of = cache(donors.object_swaps)
        tests = [SwapTest("background", label, objects[label], swaps_of) for label in labels]
        self._find(tests, FIRST_ROUND)
        tests = [test for test in tests if self._is_learned(test)]
        everywhere = [test for test in tests if donors.is_everywhere(test.label)]
        found = self._sample.ranks.map(self._neighbours, everywhere, "Finding neighbours")
        neighbours = {test.label: near for test, near in zip(everywhere, found, strict=True)}
        planned = {test.label: [test] for test in tests}
        for label, own in planned.items():
            if label in neighbours:
                own[:] = [self._against(label, other, neighbours) for other in neighbours[label]]
                own.append(SwapTest("synthetic", label, objects[label], donors.synthetic_swaps))
            if self._sample.is_large(label):
                continue
            if label in neighbours:
                own.append(SwapTest("place", label, objects[label], cache(donors.place_swaps)))
            else:
                own.append(SwapTest("phantom", label, objects[label], donors.phantom_swaps))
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
        return SwapTest("neighbour", label, candidates, cache(swaps_of), neighbour)

    def _found(self, test: SwapTest) -> list[ObjectId]:
        return list(filter(self.swapper.is_detected, test.candidates))

    def _unseen(self, test: SwapTest) -> list[ObjectId]:
        return [each for each in test.candidates if each not in self.swapper.originals]

    def _find(self, tests: Sequence[SwapTest], count: int) -> None:
        """Look at objects until each test has ``count`` that the model finds, or none are left."""
        while wanted := [
            each
            for test in tests
            if not self._is_hopeless(test)
            for each in self._unseen(test)[: max(0, count - len(self._found(test)))]
        ]:
            self.swapper.score_originals(wanted)

    def _is_hopeless(self, test: SwapTest) -> bool:
        """Whether the model found so few of a round's objects that it has not learned the class."""
        seen = len(test.candidates) - len(self._unseen(test))
        return seen >= FIRST_ROUND and len(self._found(test)) < seen * _LEARNED / 4

    def _queue(self, test: SwapTest, count: int) -> list[Swap]:
        """Every object has a first donor before any has a second. Earlier swaps stay.

        Missed objects take part. The found ones owe some of their score to a lucky background.
        """
        originals = self.swapper.originals
        by_object = (test.swaps_of(o) for o in test.candidates[:count] if originals[o] >= 0)
        in_turn = (swap for turn in zip_longest(*by_object) for swap in turn if swap)
        return list(dict.fromkeys([*test.swaps, *in_turn]))

    def _verdict(self, label: int) -> Verdict:
        objects = self._sample.objects[label]
        blank = Verdict(
            label,
            self._names[label],
            "not testable",
            images=len(by_image(objects)),
            loader=self._sample.info[objects[0].image].loader,
            is_background=self._sample.is_large(label) and self._is_in_most_images(label),
        )
        if label in self._obstacles:
            return replace(blank, reason=self._obstacles[label])
        return combine(blank, self.tests[label], self._criteria, self._names)

    def _is_in_most_images(self, label: int) -> bool:
        images = self._sample.images
        return 2 * sum(label in self._sample.info[key].classes for key in images) > len(images)
