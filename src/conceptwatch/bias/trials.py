"""Which donors an object meets, and what the model says of it there."""

from __future__ import annotations

import math
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from ..relevance.budget import Purse
from ..relevance.explainer import records_probabilities
from ..relevance.study import Study, by_image
from ..tasks import Prediction, Sample, Target
from ..tasks.bank import Bank, Pick
from ..tasks.masks import not_empty
from .decision import FEWEST_IMAGES
from .pixels import grown
from .swaps import Photo, Swap, swap_background, swap_neighbour
from .turns import SIGHTING, SWAP, USUAL_SWAPS

DONORS_AN_OBJECT = 4
_NEARBY = 0.05
Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Sighting:
    """An object on its own image. ``touching`` is each other class's share of its surroundings."""

    score: float
    recognised: bool
    touching: Mapping[int, float]


@dataclass(frozen=True)
class Stage:
    """A recipe for two images. One that replaces a ``neighbour`` serves all ``spared`` classes."""

    source: bytes
    control: bytes
    foreign: bytes
    pasted: int | None = None
    instance: int | None = None
    neighbour: int | None = None
    spared: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Trial:
    pick: Pick
    stage: Stage


class Bench:
    """Makes the swaps of one validation and scores them. The pairing depends only on ``seed``."""

    def __init__(self, study: Study, seed: int, purse: Purse) -> None:
        self.study, self._seed, self.purse = study, seed, purse
        self._areas: dict[Pick, float] = {}
        self._usual = study.bank.narrowed(USUAL_SWAPS // 2)
        self._donors: dict[tuple[Bank, int, frozenset[int]], tuple[list[bytes], ...]] = {}
        self.sightings: dict[Pick, Sighting] = {}
        self.scores: dict[Trial, tuple[float, float]] = {}
        self._picks = by_image(study.bank.first(study.bank.per_class))
        first = sorted(study.bank.samples)[:1]
        self.probabilities = any(study.spread(self._gives_probabilities, first, "Preparing"))

    def _gives_probabilities(self, image: bytes) -> bool:
        return records_probabilities(self.study.subject, self.study.task, self.study.sample(image))

    def photo(self, image: bytes) -> Photo:
        sample = self.study.sample(image)
        pixels = sample.image.to(torch.promote_types(sample.image.dtype, torch.float32))
        inside = sample.pixel_mask
        if inside is None:
            inside = torch.ones_like(pixels[0], dtype=torch.bool)
        targets = self.study.task.targets(sample, self.study.num_classes)
        visible = not_empty({slot: target.region for slot, target in targets.items()})
        return Photo(pixels, {slot: targets[slot] for slot in visible}, inside)

    def showing(self, image: bytes, pixels: Tensor) -> Sample:
        """The sample ``image`` with other pixels, in the type that the model expects."""
        sample = self.study.bank.samples[image]
        if not sample.image.is_floating_point():
            pixels = pixels.round().to(sample.image.dtype)
        return replace(sample, image=pixels.contiguous()).copy_to(self.study.device)

    def predict(self, sample: Sample) -> Prediction:
        return self.study.subject.predict(self.study.task, sample)

    def scores_at(self, prediction: Prediction, targets: Sequence[Target]) -> list[float]:
        if not prediction.is_finite:
            return [math.nan] * len(targets)
        return self.study.task.scores_at(prediction, targets, self.probabilities).tolist()

    def map(self, work: Callable[[Item], Result], items: Sequence[Item], what: str) -> list[Result]:
        """Like ``Study.spread``, for work that calls ``predict``."""
        study = self.study
        if not items:
            return []
        return study.subject.call(
            lambda: study.spread(work, items, what), study.device, exact=False
        )

    def is_everywhere(self, label: int) -> bool:
        """Whether too few images lack the class to give it foreign backgrounds."""
        return len(self.study.bank.lacking[label]) < FEWEST_IMAGES

    def look_at(self, picks: Collection[Pick]) -> None:
        """Add to ``sightings``."""
        for found in self.map(self._sight, sorted(by_image(picks)), "Finding objects"):
            self.purse.spent += SIGHTING
            self.sightings |= found

    def _sight(self, image: bytes) -> dict[Pick, Sighting]:
        photo, prediction = self.photo(image), self.predict(self.study.sample(image))
        found = dict.fromkeys(self._picks[image], Sighting(0.0, False, {}))
        picks = [pick for pick in found if pick.slot in photo.targets]
        if not picks:
            return found
        targets = [photo.targets[pick.slot] for pick in picks]
        agreed = self.study.task.recognises(prediction, targets, self.probabilities).tolist()
        scores = self.scores_at(prediction, targets)
        for pick, score, agrees in zip(picks, scores, agreed, strict=True):
            found[pick] = Sighting(score, score > 0 and agrees, {})
        common = [p for p in picks if found[p].recognised and self.is_everywhere(p.label)]
        touching = surroundings(photo, [photo.targets[pick.slot] for pick in common])
        for pick, shares in zip(common, touching, strict=True):
            found[pick] = replace(found[pick], touching=shares)
        return found

    def run(self, trials: Collection[Trial]) -> None:
        """Add to ``scores``. A swap that cannot be made scores NaN."""
        by_stage: dict[Stage, list[Trial]] = defaultdict(list)
        for trial in trials:
            if trial not in self.scores:
                by_stage[trial.stage].append(trial)

        def work(stage: Stage) -> dict[Trial, tuple[float, float]]:
            swap, trials = self.staged(stage), by_stage[stage]
            if swap is None:
                return dict.fromkeys(trials, (math.nan, math.nan))
            scores = []
            for side in swap:
                prediction = self.predict(self.showing(stage.source, side.image))
                targets = [side.targets[trial.pick.slot] for trial in trials]
                scores.append(self.scores_at(prediction, targets))
            return dict(zip(trials, zip(scores[0], scores[1], strict=True), strict=True))

        for scored in self.map(work, list(by_stage), "Swapping backgrounds"):
            self.purse.spent += SWAP
            self.scores |= scored

    def donors(self, stage: Stage, source: Photo) -> tuple[Photo, Photo]:
        return (
            self.photo(stage.control).fitted_to(source),
            self.photo(stage.foreign).fitted_to(source),
        )

    def staged(self, stage: Stage) -> Swap | None:
        source = self.photo(stage.source)
        control, foreign = self.donors(stage, source)
        if stage.neighbour is not None:
            return swap_neighbour(source, stage.neighbour, stage.spared, control, foreign)
        assert stage.pasted is not None and stage.instance is not None
        return swap_background(
            source, source.targets[stage.pasted], control, stage.instance, foreign
        )

    def background_trials(self, pick: Pick) -> list[Trial]:
        """The controls' own objects are of a like size, so little of them needs erasing."""
        area, bank = self._area(pick), self._donor_bank(pick)
        others = [p for p in bank.picks[pick.label] if p.image != pick.image and self._area(p)]
        others.sort(key=lambda other: abs(math.log(self._area(other) / area)))
        alike = others[: max(FEWEST_IMAGES, len(others) // 3)]
        pairs = self._paired((pick.image, pick.slot), alike, bank.lacking[pick.label])
        return [
            Trial(pick, Stage(pick.image, control.image, foreign, pick.slot, control.slot))
            for control, foreign in pairs
        ]

    def neighbour_trials(self, pick: Pick, neighbour: int, spared: frozenset[int]) -> list[Trial]:
        others, controls, foreigners = (
            [image for image in images if image != pick.image]
            for images in self._donors_for(self._donor_bank(pick), neighbour, spared)
        )
        if len(foreigners) < FEWEST_IMAGES:
            foreigners = others
        return [
            Trial(pick, Stage(pick.image, control, foreign, neighbour=neighbour, spared=spared))
            for control, foreign in self._paired((pick.image, neighbour), controls, foreigners)
        ]

    def _donor_bank(self, pick: Pick) -> Bank:
        """The first objects meet the same donors under any cap, so the last epoch compares."""
        return self._usual if pick in self._usual.picks[pick.label] else self.study.bank

    def _donors_for(
        self, bank: Bank, neighbour: int, spared: frozenset[int]
    ) -> tuple[list[bytes], ...]:
        """All images, those that have the ``neighbour``, and those that have something else."""
        if (key := (bank, neighbour, spared)) not in self._donors:
            images = sorted(bank.entries)
            having = [image for image in images if neighbour in bank.labels_in(image)]
            self._donors[key] = images, having, bank.with_others(spared | {neighbour})
        return self._donors[key]

    def _paired(
        self, name: object, controls: Sequence[Item], foreigners: Sequence[bytes]
    ) -> list[tuple[Item, bytes]]:
        chance = random.Random(repr((self._seed, name)))
        count = min(DONORS_AN_OBJECT, len(controls), len(foreigners))
        drawn = chance.sample(controls, count), chance.sample(foreigners, count)
        return list(zip(*drawn, strict=True))

    def _area(self, pick: Pick) -> float:
        """As a share of its image, whose labels are read once for all of its objects."""
        if pick not in self._areas:
            sample = self.study.bank.samples[pick.image]
            targets = self.study.task.targets(sample, self.study.num_classes)
            for each in self._picks[pick.image]:
                region = targets[each.slot].region
                self._areas[each] = float(region.count_nonzero() / region.numel())
        return self._areas[pick]


def surroundings(
    photo: Photo, targets: Sequence[Target], erased: Tensor | bool = False
) -> list[dict[int, float]]:
    """For each target, each other class's share of the pixels near it in ``photo``."""
    if not (photo.targets and targets):
        return [{} for _ in targets]
    labels, rows = sorted(photo.labels), []
    regions = [photo.region_of([label]) for label in labels]
    for target in targets:
        near = grown(target.region, _NEARBY) & ~(target.region | erased)
        counts = torch.stack([(region & near).count_nonzero() for region in regions])
        rows.append(counts / near.count_nonzero().clamp(min=1))
    return [
        {label: share for label, share in zip(labels, row, strict=True) if label != target.label}
        for target, row in zip(targets, torch.stack(rows).tolist(), strict=True)
    ]
