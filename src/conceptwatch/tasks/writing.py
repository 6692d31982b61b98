"""Puts other images and labels into a user's batch. The batch and its tensors stay as they were."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision.tv_tensors import TVTensor, wrap

from ..errors import SetupError
from .batch import Annotation, Batch
from .forms import describe
from .rle import decode_masks

_OTHER_LABELS = re.compile(
    r"key_?points?|kpts?|landmarks?|segments|polygons?|(.*_)?(label|class|cls)(e?s)?|has_.*",
    re.IGNORECASE,
)
_SMALLEST_MAP = 8


class Changes:
    """What takes the place of each of some tensors or lists, which are known by their identity.

    Only a trial refuses labels that would not fit, so that no run ends on a later batch's shapes.
    """

    def __init__(self, is_trial: bool) -> None:
        self.is_trial = is_trial
        self._new: dict[int, tuple[Any, Any]] = {}

    def put(self, old: Any, new: Any) -> None:
        self._new[id(old)] = old, like(old, new) if isinstance(old, Tensor) else new

    def put_entries(self, column: Any, entries: Mapping[int, Tensor]) -> None:
        """Some entries of a list, or some rows of a tensor, which all keep their shape."""
        if isinstance(column, Tensor):
            changed = column.as_subclass(Tensor).clone()
            for place, entry in entries.items():
                changed[place] = entry
            self.put(column, changed)
        else:
            for place, old in enumerate(column):
                self.put(old, entries.get(place, old))

    def applied_to(self, batch: Any, size: Sequence[int]) -> Any:
        """A new batch. ``size`` is that of an image in it."""
        parts = list(_parts(batch, self._new.keys()))
        if absent := self._new.keys() - {id(part) for _, part in parts}:
            raise SetupError(
                f"The batch {describe(batch)} cannot be written back, since "
                f"{describe(self._new[absent.pop()][0])} is computed from it and is no part of it. "
                "Do that conversion in the data set, or leave ContextDebiasing out."
            )
        written = {key for key, part in parts if key and id(part) in self._new}
        for key, part in parts if self.is_trial else ():
            is_label = isinstance(part, Tensor) and _OTHER_LABELS.fullmatch(key)
            if (
                id(part) not in self._new
                and key not in written
                and (is_label or _is_map(part, size))
            ):
                raise SetupError(
                    f"The batch has {key or 'a further map'}: {describe(part)}, which would not "
                    "fit a changed image. Only masks and boxes can be written. Drop it from "
                    "the training batches, or leave ContextDebiasing out."
                )
        return _rebuilt(batch, lambda part: self._new.get(id(part), (None, None))[1])


def _is_map(part: Any, size: Sequence[int]) -> bool:
    """Of the image's size, or of its shape at another scale."""
    if not isinstance(part, Tensor) or part.ndim < 3:
        return isinstance(part, Tensor) and part.shape == tuple(size)
    rows, columns = part.shape[-2:]
    is_scaled = abs(rows * size[1] - columns * size[0]) < max(size)
    return (rows, columns) == tuple(size) or (is_scaled and min(rows, columns) >= _SMALLEST_MAP)


def with_distinct_tensors(batch: Any) -> Any:
    """A data set may give one tensor or dict for several images. These share only their memory."""
    return _rebuilt(batch, lambda part: like(part, part) if isinstance(part, Tensor) else None)


def _rebuilt(value: Any, replacement: Callable[[Any], Any]) -> Any:
    """A copy of all containers, with each part's replacement where that is not None."""
    if (new := replacement(value)) is not None:
        return new
    if isinstance(value, list | tuple):
        items = [_rebuilt(item, replacement) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if (fields := _fields(value)) is None:
        return value
    twin = copy.copy(value)
    for key, item in fields.items():
        (twin if fields is value else vars(twin))[key] = _rebuilt(item, replacement)
    return twin


def like(old: Tensor, new: Tensor) -> Tensor:
    """With the type, the device and the class of ``old``."""
    plain = new.to(old.device, old.dtype, non_blocking=True)
    if isinstance(old, TVTensor):
        wrapped: Tensor = wrap(plain, like=old)
        return wrapped
    twin = plain.as_subclass(type(old))
    vars(twin).update(vars(old))
    return twin


def write_images(changes: Changes, images: Any, treated: Mapping[int, Batch]) -> None:
    """``images`` is what ``Task.split`` gave, and ``treated`` has one image for each place."""
    if isinstance(images, Mapping):
        masks = {place: _inside(one.annotations[0], one.device) for place, one in treated.items()}
        if "pixel_mask" in images:
            changes.put_entries(images["pixel_mask"], masks)
        if "padding" in images:
            changes.put_entries(images["padding"], {place: ~own for place, own in masks.items()})
        images = images["pixel_values"]
    changes.put_entries(images, {place: one.images[0] for place, one in treated.items()})


def _inside(annotation: Annotation, device: torch.device) -> Tensor:
    return decode_masks([annotation.inside], device)[0]


def _fields(value: Any) -> MutableMapping[Any, Any] | None:
    """Of a dict, or of a plain object that holds tensors."""
    if isinstance(value, MutableMapping):
        return value
    own = None if isinstance(value, Tensor) else getattr(value, "__dict__", None)
    return own if own and any(isinstance(each, Tensor) for each in own.values()) else None


def _parts(value: Any, whole: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Everything in a batch with its key, but for what lies inside the ``whole`` ones."""
    yield key, value
    if id(value) in whole:
        return
    if isinstance(value, list | tuple):
        for item in value:
            yield from _parts(item, whole, key)
    for name, item in (_fields(value) or {}).items():
        yield from _parts(item, whole, str(name))
