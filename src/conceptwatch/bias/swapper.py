"""Scores objects on their own images and on swapped ones, in batches."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

from ..functional.reliance import SwapScores
from ..model import FrozenModel
from ..relevance.recording import records_probabilities
from ..sampling import ObjectId, Sample, by_image
from ..sampling.sample import group_by
from ..tasks import Annotation, Batch, Mask
from .donors import Swap
from .outlines import estimate_outlines
from .pasting import paste_objects, paste_on_synthetic
from .replacing import replace_regions
from .swaps import RIMS, WITHOUT_CONTROL, SwappedImages, SwapSpec

Item = TypeVar("Item")


class Swapper:
    """The score table of one measurement. The model runs in the run's own precision.

    Attributes:
        originals: each object's score on its own image.
        scores: each swap's control and foreign score. NaN if the swap cannot be made.
    """

    def __init__(self, model: FrozenModel, sample: Sample) -> None:
        self.model, self.sample = model, sample
        self.originals: dict[ObjectId, float] = {}
        self.scores: dict[Swap, tuple[float, float]] = {}
        self._detected: set[ObjectId] = set()
        self._outlines: dict[tuple[bytes, int], tuple[Mask, Mask]] = {}
        self._is_large = cache(sample.is_large)
        self._objects = by_image(each for own in sample.objects.values() for each in own)

        def prepare() -> bool:
            one = sample.load(sample.images[:1])
            model.check_batching(one)
            return records_probabilities(model, one)

        self.probabilities = any(sample.ranks.gather(prepare))

    def is_detected(self, found: ObjectId) -> bool:
        return found in self._detected

    def has_scores(self, swap: Swap) -> bool:
        """Whether it was scored, could be made, and gave finite scores."""
        return swap in self.scores and all(map(math.isfinite, self.scores[swap]))

    def score_originals(self, objects: Collection[ObjectId]) -> None:
        """Add these objects to ``originals``, and the others in their images."""
        task, images = self.model.task, sorted(by_image(objects))

        def work(keys: Sequence[bytes]) -> Tensor:
            batch, scores = self.load(keys), []
            predictions = self.model.predict(batch, exact=False)
            for key, annotation, found in zip(keys, batch.annotations, predictions, strict=True):
                given = found, annotation, [o.slot for o in self._objects[key]], self.probabilities
                scores.append(torch.stack([task.score(*given), task.is_detected(*given)], 1))
            return torch.cat(scores)

        batches = self.batches(images, lambda key: key, 1)
        found = (each for keys in batches for key in keys for each in self._objects[key])
        rows = zip(found, self.map(work, batches, "Finding objects"), strict=True)
        for each, (score, is_detected) in rows:
            self.originals[each] = score
            if is_detected and score > 0:
                self._detected.add(each)

    def score_swaps(self, swaps: Iterable[Swap]) -> None:
        """Add to ``scores``."""
        by_spec = group_by((each for each in swaps if each not in self.scores), lambda s: s.spec)

        def work(specs: Sequence[SwapSpec]) -> Tensor:
            swapped = self.compose(specs)
            control, foreign = swapped.control, swapped.foreign
            slots = [[swap.slot for swap in by_spec[spec]] for spec in specs]
            if specs[0].kind in WITHOUT_CONTROL:
                scores = self.score(foreign, slots, swapped.possible)
                if specs[0].kind == "synthetic":
                    scores = scores.where(~self._shows_object(control), torch.nan)
                return scores[:, None].expand(-1, 2)
            return (
                self.score(Batch.joined([control, foreign]), 2 * slots, [*swapped.possible] * 2)
                .view(2, -1)
                .T
            )

        kinds = group_by(by_spec, lambda spec: spec.kind).values()
        batches = [each for own in kinds for each in self.batches(own, _source_of, 2)]
        rows = (swap for specs in batches for spec in specs for swap in by_spec[spec])
        pairs = map(tuple, self.map(work, batches, "Swapping backgrounds"))
        self.scores |= zip(rows, pairs, strict=True)

    def score(
        self, batch: Batch, slots: Sequence[Sequence[int]], possible: Sequence[bool]
    ) -> Tensor:
        """The scores of each image's objects, one after another. NaN where not ``possible``."""
        predictions, task = self.model.predict(batch, exact=False), self.model.task
        rows = zip(predictions, batch.annotations, slots, possible, strict=True)
        return torch.cat(
            [
                task.score(prediction, annotation, own, self.probabilities)
                if is_possible
                else torch.full((len(own),), torch.nan, device=batch.device)
                for prediction, annotation, own, is_possible in rows
            ]
        )

    def _shows_object(self, backgrounds: Batch) -> Tensor:
        """A background that the model takes for the object is none. For a setting that is usual."""
        pairs = zip(self.model.predict(backgrounds, False), backgrounds.annotations, strict=True)
        return torch.stack(
            [
                self.model.task.shows_class(found, own, self.probabilities)
                & (not self._is_large(own.labels[0]))
                for found, own in pairs
            ]
        )

    def names(self, swap: Swap) -> tuple[str, str, str]:
        """Of the source and both donors. A generated background has none."""
        keys, info = (swap.spec.source, swap.spec.control, swap.spec.foreign), self.sample.info
        source, control, foreign = (info[key].name if key in info else "" for key in keys)
        return source, control, foreign

    def annotation(self, key: bytes) -> Annotation:
        return self.sample.store.annotation(key).within(self.sample.info[key].unpadded)

    def load(self, keys: Sequence[bytes]) -> Batch:
        """Unlike the sample's own, these annotations know the padding that no mask marked."""
        batch, info = self.sample.load(keys), self.sample.info
        pairs = zip(keys, batch.annotations, strict=True)
        return replace(batch, annotations=[own.within(info[key].unpadded) for key, own in pairs])

    def compose(self, specs: Sequence[SwapSpec]) -> SwappedImages:
        """For swaps of one kind whose sources have one size."""
        kind, pasted = specs[0].kind, [(spec.source, spec.slot) for spec in specs]
        if kind == "synthetic":
            sources = self.load([spec.source for spec in specs])
            return paste_on_synthetic(specs, self._outlined(sources, pasted))
        batch = self.load([key for s in specs for key in (s.source, s.control, s.foreign)])
        sources, controls, foreigners = batch[0::3], batch[1::3], batch[2::3]
        if kind not in ("phantom", "neighbour"):
            sources = self._outlined(sources, pasted, kind == "inner rim")
        if kind in RIMS:
            replaced = [(spec.control, spec.replaced) for spec in specs]
            controls = self._outlined(controls, replaced, kind == "inner rim")
            rivals = [(spec.foreign, spec.rival) for spec in specs]
            foreigners = self._outlined(foreigners, rivals, kind == "inner rim")
        make = replace_regions if kind in ("neighbour", *RIMS) else paste_objects
        return make(specs, sources, controls, foreigners)

    def _outlined(
        self, batch: Batch, objects: Sequence[tuple[bytes, int | None]], is_tight: bool = False
    ) -> Batch:
        """With an outline for one object of each image. A box would bring its background along."""
        annotations = list(batch.annotations)
        boxes = {
            n: (key, slot)
            for n, (key, slot) in enumerate(objects)
            if slot is not None and annotations[n].outlines[slot] is None
        }
        if new := {box: n for n, box in boxes.items() if box not in self._outlines}:
            found = estimate_outlines(batch.take(new.values()), [slot for _, slot in new])
            self._outlines |= zip(new, found, strict=True)
        for n, (key, slot) in boxes.items():
            annotations[n] = annotations[n].with_outline(slot, self._outlines[key, slot][is_tight])
        return replace(batch, annotations=annotations)

    def table(self, swaps: Sequence[Swap], places: Sequence[int] | None = None) -> SwapScores:
        """These rows as ``ContextReliance`` takes them. ``places`` numbers their source images."""
        rows = [(self.originals[swap.object], *self.scores[swap]) for swap in swaps]
        return SwapScores(
            torch.tensor(places or [0] * len(swaps), dtype=torch.long),
            torch.tensor([swap.object.label for swap in swaps], dtype=torch.long),
            *torch.tensor(rows, dtype=torch.float32).view(-1, 3).T,
        )

    def batches(
        self, items: Iterable[Item], image_of: Callable[[Item], bytes], images_each: int
    ) -> list[list[Item]]:
        """For items that each take this many images of one size."""
        at_once = self.model.images_at_once
        return self.sample.batches(items, image_of, lambda size: at_once(size) // images_each)

    def map(
        self, work: Callable[[list[Item]], Tensor], batches: Sequence[list[Item]], description: str
    ) -> list:
        """The rows of all batches' results. They are read from the device only at the end."""
        results = self.sample.ranks.map(work, batches, description)
        return [row for result in results for row in result.tolist()]


def _source_of(spec: SwapSpec) -> bytes:
    return spec.source
