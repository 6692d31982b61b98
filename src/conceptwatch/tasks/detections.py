"""Reads a detector's output."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from torch import Tensor
from torchvision.ops import box_convert

from ..batching import on_device, to_host
from ..errors import SetupError
from ..isolation import full_precision
from .forms import describe
from .prediction import Prediction
from .rle import Size

_KEYS = ("boxes", "scores", "labels")


@dataclass(frozen=True)
class Detections(Prediction):
    """One entry a box in ``scores``, ``labels`` and ``corners`` (xyxy in pixels).

    ``is_grid`` says that there is a box for every cell, with no NMS yet.
    """

    labels: Tensor
    corners: Tensor
    is_grid: bool = False

    holds_probabilities = True

    def take(self, places: Tensor) -> Detections:
        scores = self.scores[places]
        corners = self.corners[places].to(scores)
        return Detections(scores, self.num_classes, self.labels[places], corners)


def on_host(predictions: Sequence[Prediction]) -> list[Detections]:
    """Their copies, with one wait for the device."""
    found = cast(Sequence[Detections], predictions)
    copies = iter(to_host([t for each in found for t in (each.scores, each.labels, each.corners)]))
    return [
        replace(each, scores=next(copies), labels=next(copies), corners=next(copies))
        for each in found
    ]


def read_detections(output: Any, count: int) -> list[Detections]:
    """The forms that need no knowledge of the model."""
    if found := from_dicts(output, count):
        return found
    first = output[0] if isinstance(output, list | tuple) and output else output
    if isinstance(first, Tensor) and len(first) == count and _is_yolo_grid(first):
        return from_grid(first)
    raise SetupError(
        f"Cannot tell the boxes and scores in the model's output {describe(output)}. Convert it "
        "with task=cw.Detection(output=...) to a dict with 'boxes' (xyxy, pixels), 'scores' and "
        "'labels', using PyTorch operations."
    )


def from_dicts(output: Any, count: int) -> list[Detections] | None:
    """One dict an image, or one for all."""
    listed = output if isinstance(output, list | tuple) and output else [output]
    if not (isinstance(listed[0], Mapping) and set(_KEYS) <= listed[0].keys()):
        return None
    if len(listed) == 1 < count and all(len(listed[0][key]) == count for key in _KEYS):
        listed = [{key: listed[0][key][place] for key in _KEYS} for place in range(count)]
    is_whole = len(listed) == count and all(map(_is_consistent, listed))
    return list(map(_from_dict, listed)) if is_whole else None


def from_grid(grid: Tensor) -> list[Detections]:
    """images × (4 + classes) × anchors: centre and size in pixels, then probabilities."""
    corners = box_convert(full_precision(grid[:, :4].mT), "cxcywh", "xyxy")
    rows = zip(*grid[:, 4:].max(1), corners, strict=True)
    return [Detections(s, grid.shape[1] - 4, k, c, is_grid=True) for s, k, c in rows]


def from_queries(classes: Tensor, boxes: Tensor, frames: Sequence[Size]) -> list[Detections]:
    """images × queries × probabilities, and their centres and sizes as shares of the frames."""
    sizes = on_device([[frame[::-1] * 2] for frame in frames], boxes.device)
    corners = box_convert(full_precision(boxes), "cxcywh", "xyxy") * sizes
    rows = zip(*classes.max(2), corners, strict=True)
    return [Detections(scores, classes.shape[2], labels, own) for scores, labels, own in rows]


def _is_consistent(found: Mapping[str, Tensor]) -> bool:
    return found["boxes"].numel() == 4 * found["scores"].numel() == 4 * found["labels"].numel()


def _from_dict(found: Mapping[str, Tensor]) -> Detections:
    labels, corners = found["labels"].reshape(-1).long(), found["boxes"].reshape(-1, 4)
    return Detections(found["scores"].reshape(-1), None, labels, corners)


def _is_yolo_grid(grid: Tensor) -> bool:
    if grid.ndim != 3 or grid.shape[1] < 5 or not grid.numel():
        return False
    return not ((grid[:, 4:] < 0) | (grid[:, 4:] > 1)).any() | (grid[:, :4].max() <= 1.5)
