"""Scores objects on their own images and on swapped ones, in batches."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ..functional.reliance import SwapScores
from ..model import FrozenModel
from ..relevance.recording import records_probabilities
from ..sampling import ObjectId, Sample, by_image
from ..sampling.sample import group_by
from ..tasks import Batch
from .donors import Swap
from .swaps import SwappedImages, SwapSpec, paste_objects, replace_neighbours

Item = TypeVar("Item")


class Swapper:
    """The score table of one measurement. The model runs in the run's own precision.

    Attributes:
        originals: each object's score on its own image, or NaN if the model does not detect it.
        scores: each swap's control and foreign score. NaN if the swap cannot be made.
    """

    def __init__(self, model: FrozenModel, sample: Sample) -> None:
        self.model, self.sample = model, sample
        self.originals: dict[ObjectId, float] = {}
        self.scores: dict[Swap, tuple[float, float]] = {}
        self._objects = by_image(each for own in sample.objects.values() for each in own)

        def prepare() -> bool:
            one = sample.load(sample.images[:1])
            model.check_batching(one)
            return records_probabilities(model, one)

        self.probabilities = any(sample.ranks.gather(prepare))

    def is_detected(self, found: ObjectId) -> bool:
        return self.originals.get(found, math.nan) > 0

    def score_originals(self, objects: Collection[ObjectId]) -> None:
        """Add these objects to ``originals``, and the others in their images."""
        task, images = self.model.task, sorted(by_image(objects))

        def work(keys: Sequence[bytes]) -> Tensor:
            batch, scores = self.sample.load(keys), []
            predictions = self.model.predict(batch, exact=False)
            for key, annotation, found in zip(keys, batch.annotations, predictions, strict=True):
                given = found, annotation, [o.slot for o in self._objects[key]], self.probabilities
                scores.append(task.score(*given).where(task.is_detected(*given), torch.nan))
            return torch.cat(scores)

        batches = self.batches(images, lambda key: key, 1)
        found = (each for keys in batches for key in keys for each in self._objects[key])
        self.originals |= zip(found, self.map(work, batches, "Finding objects"), strict=True)

    def score_swaps(self, swaps: Iterable[Swap]) -> None:
        """Add to ``scores``."""
        by_spec = group_by((each for each in swaps if each not in self.scores), lambda s: s.spec)

        def work(specs: Sequence[SwapSpec]) -> Tensor:
            swapped = self.compose(specs)
            control, foreign = swapped.control, swapped.foreign
            both = Batch(
                [*control.images, *foreign.images],
                [*control.annotations, *foreign.annotations],
                control.as_list,
            )
            slots = [[swap.slot for swap in by_spec[spec]] for spec in specs]
            scores = self.score(both, 2 * slots, [*swapped.possible] * 2)
            return scores.view(2, -1).T

        pasting, replacing = ([s for s in by_spec if (s.pasted is None) == kind] for kind in (0, 1))
        batches = [b for own in (pasting, replacing) for b in self.batches(own, _source_of, 2)]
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

    def compose(self, specs: Sequence[SwapSpec]) -> SwappedImages:
        """For swaps of one kind whose sources have one size."""
        keys = [key for spec in specs for key in (spec.source, spec.control, spec.foreign)]
        batch = self.sample.load(keys)
        make = replace_neighbours if specs[0].pasted is None else paste_objects
        return make(specs, batch[0::3], batch[1::3], batch[2::3])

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
        """Items whose images have one size, in batches that do not depend on the ranks."""
        batches = []
        for size, own in group_by(
            items, lambda item: self.sample.info[image_of(item)].size
        ).items():
            step = max(1, self.model.images_at_once(size) // images_each)
            batches += [own[start : start + step] for start in range(0, len(own), step)]
        return batches

    def map(
        self, work: Callable[[list[Item]], Tensor], batches: Sequence[list[Item]], description: str
    ) -> list:
        """The rows of all batches' results. They are read from the device only at the end."""
        results = self.sample.ranks.map(work, batches, description)
        return [row for result in results for row in result.tolist()]


def _source_of(spec: SwapSpec) -> bytes:
    return spec.source
