"""Chooses the objects that a validation explains, and keeps their images until it ends.

Objects are ranked by a hash of their image. So the choice is spread over the whole validation set,
and does not depend on its order, the batch size or how it is split between processes.
"""

from __future__ import annotations

import hashlib
from bisect import insort
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .base import Sample

# However large the images are, a class keeps this many.
_FEWEST = 4


@dataclass(frozen=True, order=True)
class Pick:
    """A labelled object. A class's second object in an image comes after every image's first."""

    turn: int
    image: bytes
    slot: int
    label: int


def fingerprint(image: Tensor) -> bytes:
    """Integer sums are exact on every device, and only they have to leave it."""
    bits = image.float().contiguous().view(torch.int32)
    sums = torch.cat([bits.sum(-1).flatten(), bits.sum(-2).flatten()])
    return hashlib.blake2b(sums.cpu().numpy().tobytes(), digest_size=12).digest()


@dataclass(frozen=True)
class Entry:
    """What the choice needs to know of an image. ``labelled`` is from ``Task.labelled``."""

    image: bytes
    labelled: Mapping[int, int]
    nbytes: int

    @cached_property
    def labels(self) -> frozenset[int]:
        return frozenset(self.labelled.values())


class Bank:
    """For each class, ``per_class`` of its objects and as many images that lack it.

    ``images`` has as many again, whatever they show.
    Samples are kept on the CPU. ``per_class`` falls when they would pass ``max_bytes``.
    """

    def __init__(self, per_class: int, max_bytes: float = float("inf")) -> None:
        self.per_class, self.max_bytes = per_class, max_bytes
        self.entries: dict[bytes, Entry] = {}
        self.samples: dict[bytes, Sample] = {}
        self.picks: dict[int, list[Pick]] = {}
        self.lacking: dict[int, list[bytes]] = {}
        self.images: list[bytes] = []

    def first(self, count: int) -> list[Pick]:
        """The first ``count`` objects of each class."""
        return [pick for label in sorted(self.picks) for pick in self.picks[label][:count]]

    def narrowed(self, per_class: int) -> Bank:
        """The choice that a smaller bank would have made, without the samples."""
        smaller = Bank(min(per_class, self.per_class))
        smaller.entries, smaller.images = dict(self.entries), list(self.images)
        smaller.picks = {label: list(picks) for label, picks in self.picks.items()}
        smaller.lacking = {label: list(images) for label, images in self.lacking.items()}
        smaller._trim()
        return smaller

    def labels_in(self, image: bytes) -> frozenset[int]:
        return self.entries[image].labels

    def with_others(self, labels: frozenset[int]) -> list[bytes]:
        """The images that have a class beyond these."""
        return [image for image in sorted(self.entries) if not self.labels_in(image) <= labels]

    def offer(self, sample: Sample, labelled: Mapping[int, int]) -> None:
        """An image seen twice counts once."""
        entry = Entry(fingerprint(sample.image), labelled, sample.nbytes)
        self.enter(entry)
        if entry.image in self.entries and entry.image not in self.samples:
            self.samples[entry.image] = sample.copy_to("cpu")

    def enter(self, entry: Entry) -> None:
        """Make the choice, and leave it to the caller to add the sample."""
        if entry.image in self.entries:
            return
        turns: Counter[int] = Counter()
        ranked: list[tuple[list[Any], Any]] = [(self.images, entry.image)]
        for slot, label in entry.labelled.items():
            if label not in self.picks:
                self.picks[label], self.lacking[label] = [], list(self.images)
            ranked.append((self.picks[label], Pick(turns[label], entry.image, slot, label)))
            turns[label] += 1
        ranked += [(images, entry.image) for k, images in self.lacking.items() if k not in turns]
        if all(len(chosen) >= self.per_class and chosen[-1] < own for chosen, own in ranked):
            return
        self.entries[entry.image] = entry
        for chosen, own in ranked:
            insort(chosen, own)
        self._trim()
        while self.per_class > _FEWEST and self._nbytes() > self.max_bytes:
            self.per_class -= 1
            self._trim()

    def _nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries.values())

    def _trim(self) -> None:
        used: set[bytes] = set()
        for picks in self.picks.values():
            del picks[self.per_class :]
            used.update(pick.image for pick in picks)
        for images in (self.images, *self.lacking.values()):
            del images[self.per_class :]
            used.update(images)
        for image in self.entries.keys() - used:
            del self.entries[image]
            self.samples.pop(image, None)
