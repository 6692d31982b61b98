"""Reads a detector's output."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, cast

from torch import Tensor, nn
from torchvision.ops import box_convert

from ..batching import on_device, to_host
from ..errors import SetupError
from ..isolation import full_precision
from .base import Prediction
from .forms import describe
from .rle import Size

_KEYS = ("boxes", "scores", "labels")
# In RetinaNet and FCOS, in SSD, and in the R-CNNs.
_CLASS_COUNTS = (
    "head.classification_head.num_classes",
    "head.classification_head.num_columns",
    "roi_heads.box_predictor.cls_score.out_features",
)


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


def read_detections(output: Any, model: nn.Module, frames: Sequence[Size]) -> list[Detections]:
    """One result for each image, whose normalised boxes refer to its frame."""
    listed = output if isinstance(output, list | tuple) and output else [output]
    first, count = listed[0], len(frames)
    if isinstance(first, Mapping) and {"boxes", "scores", "labels"} <= first.keys():
        if len(listed) == 1 < count and all(len(first[key]) == count for key in _KEYS):
            listed = [{key: first[key][place] for key in _KEYS} for place in range(count)]
        if len(listed) == count and all(map(_is_consistent, listed)):
            return list(map(_from_dict, listed))
    elif isinstance(first, Mapping) and {"logits", "pred_boxes"} <= first.keys():
        logits, boxes = (full_precision(first[key]) for key in ("logits", "pred_boxes"))
        return _from_queries(logits, boxes, model, frames)
    elif isinstance(first, Tensor) and len(first) == count and _is_yolo_grid(first):
        scores, labels = first[:, 4:].max(1)
        corners = box_convert(full_precision(first[:, :4].mT), "cxcywh", "xyxy")
        rows = zip(scores, labels, corners, strict=True)
        return [Detections(s, first.shape[1] - 4, k, c, is_grid=True) for s, k, c in rows]
    raise SetupError(
        f"Cannot tell the boxes and scores in the model's output {describe(output)}. Convert it "
        "with task=cw.Detection(output=...) to a dict with 'boxes' (xyxy, pixels), 'scores' and "
        "'labels', using PyTorch operations."
    )


def _is_consistent(found: Mapping[str, Tensor]) -> bool:
    return found["boxes"].numel() == 4 * found["scores"].numel() == 4 * found["labels"].numel()


def _from_dict(found: Mapping[str, Tensor]) -> Detections:
    labels, corners = found["labels"].reshape(-1).long(), found["boxes"].reshape(-1, 4)
    return Detections(found["scores"].reshape(-1), None, labels, corners)


def torchvision_classes(model: nn.Module) -> int | None:
    """How many labels one of torchvision's own detectors has. A wrapper might renumber them."""
    if not type(model).__module__.startswith("torchvision."):
        return None
    for path in _CLASS_COUNTS:
        with suppress(AttributeError):
            return int(attrgetter(path)(model))
    return None


def _is_yolo_grid(grid: Tensor) -> bool:
    """images × (4 + classes) × anchors: centre and size in pixels, then probabilities."""
    if grid.ndim != 3 or grid.shape[1] < 5 or not grid.numel():
        return False
    return not ((grid[:, 4:] < 0) | (grid[:, 4:] > 1)).any() | (grid[:, :4].max() <= 1.5)


def _from_queries(
    logits: Tensor, boxes: Tensor, model: nn.Module, frames: Sequence[Size]
) -> list[Detections]:
    """DETR has a softmax with a last class for 'no object'; its successors have sigmoids."""
    configs = (getattr(module, "config", None) for module in model.modules())
    num_labels = next((c.num_labels for c in configs if hasattr(c, "num_labels")), None)  # type: ignore[union-attr]
    if num_labels not in (logits.shape[2], logits.shape[2] - 1):
        raise SetupError(
            "The model gives 'logits' and 'pred_boxes', but no config.num_labels that tells "
            "whether the last class means 'no object'. Convert the output with task=cw.Detection("
            "output=...) to a dict with 'boxes' (xyxy, pixels), 'scores' and 'labels'."
        )
    classes = logits.sigmoid() if num_labels == logits.shape[2] else logits.softmax(2)[..., :-1]
    sizes = on_device([[frame[::-1] * 2] for frame in frames], boxes.device)
    rows = zip(*classes.max(2), box_convert(boxes, "cxcywh", "xyxy") * sizes, strict=True)
    return [Detections(scores, num_labels, labels, corners) for scores, labels, corners in rows]
