"""What a data loader's batch calls its images."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from ..tasks.forms import targets_on_host

_NAME_KEY = re.compile(r"(.*_)?(file|filename|path|name)s?", re.IGNORECASE)
_ID_KEY = re.compile(r"((image|img|sample)_?)?(id|idx|index)s?", re.IGNORECASE)


def image_names(batch: Any, count: int) -> list[str]:
    """File names if there are any, or else other texts, or ids. Empty if there are none."""
    columns = [(key, own) for key, own in _columns(batch, count) if len(own) == count]
    texts = [(k, own) for k, own in columns if all(isinstance(e, str | os.PathLike) for e in own)]
    named = [own for key, own in texts if _NAME_KEY.fullmatch(key)]
    # Among a tuple's texts, those that repeat are a class or a site.
    others = sorted((own for _, own in texts), key=lambda own: -len(set(own)))
    if named or others:
        return [os.fspath(each) for each in (named or others)[0]]
    for key, own in columns:
        if _ID_KEY.fullmatch(key):
            values = (
                e.flatten().tolist() if isinstance(e, Tensor) else [e] for e in targets_on_host(own)
            )
            return [f"{key} {' '.join(map(str, each))}" for each in values]
    return []


def _columns(batch: Any, count: int, key: str = "") -> Iterator[tuple[str, list[Any]]]:
    """All that may have one entry an image, with its key."""
    if isinstance(batch, Mapping):
        for name, value in batch.items():
            yield from _columns(value, count, str(name))
    elif isinstance(batch, Tensor) and batch.numel() == count:
        yield key, list(batch.flatten())
    elif isinstance(batch, list | tuple) and batch:
        if len(batch) == count and all(isinstance(each, Mapping) for each in batch):
            yield from ((str(k), [each[k] for each in batch if k in each]) for k in batch[0])
        elif key or isinstance(batch[0], str | os.PathLike):
            yield key, list(batch)
        else:
            for part in batch:
                yield from _columns(part, count)
