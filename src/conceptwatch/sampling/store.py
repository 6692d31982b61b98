"""Keeps images without loss: in memory up to a limit, and on disk past it."""

from __future__ import annotations

import pickle
import sqlite3
from collections.abc import Sequence

import torch
from torch import Tensor

from ..batching import to_host
from ..tasks import Annotation, Batch

#: An annotation and an image, as they are stored and sent between processes.
Record = tuple[bytes, bytes]
# The rest of ``memory_gb`` is for the index of the sample and the images on their way in.
_FOR_IMAGES = 0.8
_LEVELS = 256


class ImageStore:
    """A temporary SQLite database, which writes a file only once its cache is full.

    That file has no name, so the system removes it however the process ends.
    """

    def __init__(self, memory_gb: float) -> None:
        kibibytes = max(1, int(min(_FOR_IMAGES * memory_gb * 1e9 / 1024, 2**31 - 1)))
        self._database = sqlite3.connect("", isolation_level=None)
        self._database.executescript(
            "PRAGMA page_size = 65536; PRAGMA journal_mode = OFF; PRAGMA secure_delete = OFF;"
            f"PRAGMA cache_size = -{kibibytes};"
            "CREATE TABLE images (key BLOB PRIMARY KEY, annotation BLOB, image BLOB);"
        )

    def write(self, key: bytes, record: Record) -> None:
        try:
            self._database.execute("INSERT OR IGNORE INTO images VALUES (?, ?, ?)", (key, *record))
        except sqlite3.OperationalError as error:
            raise OSError(
                f"The sampled images do not fit into memory_gb, and the disk took no more: "
                f"{error}. Raise memory_gb, or set TMPDIR to a folder with more room."
            ) from error

    def read(self, key: bytes) -> Record:
        query = "SELECT annotation, image FROM images WHERE key = ?"
        record: Record = self._database.execute(query, (key,)).fetchone()
        return record

    def remove(self, key: bytes) -> None:
        self._database.execute("DELETE FROM images WHERE key = ?", (key,))

    def annotation(self, key: bytes) -> Annotation:
        query = "SELECT annotation FROM images WHERE key = ?"
        annotation: Annotation = pickle.loads(self._database.execute(query, (key,)).fetchone()[0])
        return annotation

    def load(self, keys: Sequence[bytes], device: torch.device | str = "cpu") -> Batch:
        loaded = {key: _decode(self.read(key), device) for key in set(keys)}
        images, annotations, as_list = zip(*(loaded[key] for key in keys), strict=True)
        return Batch(images, annotations, as_list[0])

    def close(self) -> None:
        self._database.close()


def encode(batch: Batch) -> list[Record]:
    """One record an image."""
    attempts = [_as_bytes(image) for image in batch.images]
    are_exact = to_host([is_exact for _, _, is_exact in attempts])
    stored = [
        [codes, palette] if is_exact else [image]
        for image, (codes, palette, _), is_exact in zip(
            batch.images, attempts, are_exact, strict=True
        )
    ]
    copies, records = iter(to_host([each for own in stored for each in own])), []
    for annotation, own in zip(batch.annotations, stored, strict=True):
        parts = [_pack(next(copies)) for _ in own]
        records.append((pickle.dumps(annotation), pickle.dumps((parts, batch.as_list), protocol=5)))
    return records


def _decode(record: Record, device: torch.device | str) -> tuple[Tensor, Annotation, bool]:
    parts, as_list = pickle.loads(record[1])
    image, *palette = (_unpack(*part).to(device, non_blocking=True) for part in parts)
    if palette:
        image = palette[0].gather(1, image.flatten(1).long()).view(image.shape)
    return image, pickle.loads(record[0]), as_list


def _as_bytes(image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """An 8-bit image that was scaled or normalised: its bytes, and each channel's 256 values.

    Last, whether these give it back exactly.
    """
    if not image.is_floating_point():
        return image, image, image.new_zeros((), dtype=torch.bool)
    values = image.flatten(1)
    low, high = values.amin(1, keepdim=True).float(), values.amax(1, keepdim=True).float()
    codes = (values - low).mul_((_LEVELS - 1) / (high - low)).nan_to_num_(0, 0, 0).round_()
    places = codes.clamp_(0, _LEVELS - 1).long()
    palette = values.new_zeros(len(values), _LEVELS).scatter_(1, places, values)
    return codes.byte().view(image.shape), palette, (palette.gather(1, places) == values).all()


def _pack(tensor: Tensor) -> tuple[object, torch.dtype, torch.Size]:
    """As raw bytes, since NumPy has no bfloat16."""
    return tensor.view(-1).view(torch.uint8).numpy(), tensor.dtype, tensor.shape


def _unpack(raw: object, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    return torch.from_numpy(raw).view(dtype).view(shape)
