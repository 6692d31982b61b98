"""Chooses a sample from a stream of images.

The images with the lowest hashes are kept. So the choice is spread over the whole validation set,
and does not depend on its order, the batch size or how it is split between processes.
"""

from __future__ import annotations

from bisect import insort
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch

from ..distributed import Ranks
from ..tasks import Batch
from .sample import ImageInfo, ObjectId, Sample, with_appearance
from .store import ImageStore, Record, encode

_BYTES_A_MESSAGE = 2**24


class Sampler:
    """Keeps ``per_class`` objects of each class, and as many images that lack it."""

    def __init__(self, per_class: int, store: ImageStore, loader: int = 0) -> None:
        """Several data loaders each have a sampler, and share the ``store``."""
        self._per_class, self._store, self._loader = per_class, store, loader
        self._info: dict[bytes, ImageInfo] = {}
        self._uses: Counter[bytes] = Counter()
        self._objects: dict[int, list[ObjectId]] = {}
        # Twice as many first images hold enough that lack a class, unless it is in half of them.
        # So only such common classes need a list of their own, and the others cost no time.
        self._images: list[bytes] = []
        self._occurrences: Counter[int] = Counter()
        self._lacking_common: dict[int, list[bytes]] = {}

    def add(
        self,
        keys: Sequence[bytes],
        batch: Batch,
        groups: Sequence[str] = (),
        names: Sequence[str] = (),
    ) -> None:
        """Offer these images. One that comes twice counts once."""
        new = {}
        for place, (key, annotation) in enumerate(zip(keys, batch.annotations, strict=True)):
            key += str(self._loader).encode() if self._loader else b""
            group, name = groups[place] if groups else None, names[place] if names else ""
            if self._choose(ImageInfo.of(key, annotation, self._loader, group, name)):
                new[key] = place
        kept = {key: place for key, place in new.items() if key in self._info}
        chosen = batch.take(kept.values())
        described = with_appearance([self._info[key] for key in kept], chosen)
        for info, record in zip(described, encode(chosen), strict=True):
            self._info[info.key] = info
            self._store.write(info.key, record)

    def sample(self, device: torch.device, ranks: Ranks) -> Sample:
        """What one process would have chosen from the images of all."""
        if ranks.world_size > 1:
            self._merge(ranks)
        objects = dict(sorted(self._objects.items()))
        lacking = {
            label: self._lacking_common.get(label) or self._first_lacking(label)
            for label in objects
        }
        whole = Sample(objects, lacking, self._images, self._info, self._store, device, ranks)
        return whole.narrowed(self._per_class)

    def _choose(self, info: ImageInfo) -> bool:
        """Whether the image is new and kept. Those that it displaces are removed."""
        key = info.key
        if key in self._info:
            return False
        for label in info.classes - self._lacking_common.keys():
            if self._occurrences[label] >= self._per_class:
                self._lacking_common[label] = self._first_lacking(label)
                self._uses.update(self._lacking_common[label])
        self._info[key] = info
        dropped = self._insert(self._images, key, key, 2 * self._per_class)
        self._occurrences.update(info.classes)
        for image in dropped:
            self._occurrences.subtract(self._info[image].classes)
        for label, images in self._lacking_common.items():
            if label not in info.classes:
                dropped += self._insert(images, key, key, self._per_class)
        seen: Counter[int] = Counter()
        for slot, label in enumerate(info.labels):
            # A box can lie outside its image.
            if info.areas[slot] and seen[label] < self._per_class:
                found = ObjectId(seen[label], key, slot, label)
                chosen = self._objects.setdefault(label, [])
                dropped += [o.image for o in self._insert(chosen, found, key, self._per_class)]
                seen[label] += 1
        self._uses.subtract(dropped)
        for image in {image for image in dropped if not self._uses[image]}:
            del self._uses[image], self._info[image]
            self._store.remove(image)
        return key in self._info

    def _insert(self, chosen: list[Any], item: Any, key: bytes, most: int) -> list[Any]:
        """Put ``item`` of the image ``key`` in its place, and return what falls off the end."""
        insort(chosen, item)
        self._uses[key] += 1
        return [chosen.pop()] if len(chosen) > most else []

    def _first_lacking(self, label: int) -> list[bytes]:
        lacking = (key for key in self._images if label not in self._info[key].classes)
        return list(islice(lacking, self._per_class))

    def _merge(self, ranks: Ranks) -> None:
        """All ranks choose again from what each kept. Only the chosen images travel."""
        held = ranks.gather(lambda: list(self._info.values()))
        senders = {info.key: rank for rank, own in enumerate(held) for info in own}
        ranks.gather(lambda: [self._choose(info) for own in held for info in own])
        unsent = (key for key in sorted(self._info) if senders[key] == ranks.rank)
        while any(messages := ranks.gather(partial(self._next_message, unsent))):
            ranks.gather(partial(self._receive, messages))

    def _next_message(self, keys: Iterator[bytes]) -> dict[bytes, Record]:
        message, length = {}, 0
        for key in keys:
            message[key] = self._store.read(key)
            if (length := length + sum(map(len, message[key]))) > _BYTES_A_MESSAGE:
                break
        return message

    def _receive(self, messages: list[dict[bytes, Record]]) -> None:
        for message in messages:
            for key, record in message.items():
                self._store.write(key, record)
