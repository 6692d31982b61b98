"""A hash of an image's pixels that is the same on every device."""

from __future__ import annotations

import hashlib
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ..tasks import Batch


def fingerprints(batch: Batch) -> list[bytes | None]:
    """Each image's key, or None if a pixel is NaN or infinite. It waits for the device once.

    Images sort by their pixels. The same pixels with other labels are another image.
    """
    parts = [_row_sums(image) for image in batch.images]
    sums = torch.cat(parts).cpu().split(list(map(len, parts))) if parts else ()
    keys: list[bytes | None] = []
    for own, annotation in zip(sums, batch.annotations, strict=True):
        pixels = own.numpy().tobytes() + repr(annotation.size).encode()
        labels = repr(annotation.labels).encode() + annotation.boxes.tobytes()
        keys.append(_digest(pixels, 12) + _digest(labels, 4) if own[-1] else None)
    return keys


def _row_sums(image: Tensor) -> Tensor:
    """For each row, its bits summed with a weight for each column. Last, whether all are finite.

    Integer sums are exact, and only they have to leave the device.
    """
    values = image.float().contiguous()
    weights = _column_weights(image.shape[-1], image.device)
    sums = values.view(torch.int32).long().mul_(weights).sum(-1).flatten()
    return torch.cat([sums, torch.stack(values.aminmax()).isfinite().all()[None]])


@lru_cache(maxsize=8)
def _column_weights(width: int, device: torch.device) -> Tensor:
    noise = np.frombuffer(hashlib.shake_128().digest(8 * width), "<i8")
    return torch.from_numpy(noise | 1).to(device)


def _digest(data: bytes, length: int) -> bytes:
    return hashlib.blake2b(data, digest_size=length).digest()
