"""Recent training images, from which the objects and their new surroundings are taken."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

from torch import Tensor

from ..bias.outlines import estimate_outlines
from ..sampling.sample import LARGEST_OBJECT, picture_bounds
from ..tasks import Annotation, Batch, Mask
from ..tasks.rle import Bounds

_IMAGES_A_CLASS, _DONORS = 32, 64
# Outlines are estimated for so many boxes of one class in an image.
_MOST_OBJECTS = 8
# A rare class must not be taught from a few objects alone.
_MOST_USES = 8


@dataclass(eq=False)
class StoredImage:
    """``outlines`` has, by their slot, the objects that can be cut out."""

    image: Tensor
    annotation: Annotation
    unpadded: Bounds
    outlines: dict[int, Mask] = field(default_factory=dict)
    uses: int = 0

    def slots_of(self, label: int) -> list[int]:
        return [slot for slot in self.outlines if self.annotation.labels[slot] == label]


class TrainingStore:
    """It lies on the batches' device, and holds at most ``memory_gb``."""

    def __init__(self, memory_gb: float) -> None:
        self._most_bytes = memory_gb * 1e9
        self._donors: deque[StoredImage] = deque(maxlen=_DONORS)
        self._with_class: dict[int, deque[StoredImage]] = {}

    def add(self, batch: Batch, labels: Collection[int], chance: random.Random) -> None:
        """Keep these images as donors, and as examples of the ``labels`` that they show."""
        triples = zip(batch.images, batch.annotations, picture_bounds(batch), strict=True)
        entries = [StoredImage(image.clone(), own, bounds) for image, own, bounds in triples]
        boxes = []
        for place, entry in enumerate(entries):
            for slot in _cut_out(entry.annotation, labels, chance):
                if (outline := entry.annotation.outlines[slot]) is None:
                    boxes.append((place, slot))
                else:
                    entry.outlines[slot] = outline
        estimated = estimate_outlines(
            batch.take([place for place, _ in boxes]), [s for _, s in boxes]
        )
        for (place, slot), (outline, _) in zip(boxes, estimated, strict=True):
            entries[place].outlines[slot] = outline
        for entry in entries:
            self._donors.append(entry)
            for label in filter(entry.slots_of, labels):
                self._with_class.setdefault(label, deque(maxlen=_IMAGES_A_CLASS)).append(entry)
        queues = [self._donors, *self._with_class.values()]
        while sum(each.image.nbytes for each in set().union(*queues)) > self._most_bytes:
            max(queues, key=len).popleft()

    def example(self, label: int, chance: random.Random) -> StoredImage | None:
        if not (fresh := [e for e in self._with_class.get(label, ()) if e.uses < _MOST_USES]):
            return None
        chosen = chance.choice(fresh)
        chosen.uses += 1
        return chosen

    def donor(self, label: int, example: StoredImage, chance: random.Random) -> StoredImage | None:
        """One that lacks the class, or else any other."""
        others = [each for each in self._donors if each is not example]
        lacking = [each for each in others if label not in each.annotation.labels]
        return chance.choice(lacking or others) if others else None


def _cut_out(annotation: Annotation, labels: Collection[int], chance: random.Random) -> list[int]:
    """The objects of these classes, and one of another. What fills much of the image is none."""
    shares = annotation.areas / max(1, annotation.inside.area)
    slots = [slot for slot, share in enumerate(shares) if 0 < share <= LARGEST_OBJECT]
    chance.shuffle(slots)
    own = [[slot for slot in slots if annotation.labels[slot] == k][:_MOST_OBJECTS] for k in labels]
    others = [slot for slot in slots if annotation.labels[slot] not in labels]
    return [slot for each in own for slot in each] + others[:1]
