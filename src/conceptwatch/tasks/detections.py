"""Reads a detector's output for one image."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torchvision.ops import box_convert

from ..errors import SetupError
from ..isolation import full_precision
from .base import Prediction
from .forms import describe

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


def read_detections(output: Any, model: nn.Module, frame: tuple[int, int]) -> Detections:
    first = output[0] if isinstance(output, list | tuple) and output else output
    if isinstance(first, Mapping) and {"boxes", "scores", "labels"} <= first.keys():
        scores, labels = first["scores"].reshape(-1), first["labels"].reshape(-1).long()
        if first["boxes"].numel() == 4 * len(scores) == 4 * len(labels):
            return Detections(scores, None, labels, first["boxes"].reshape(-1, 4))
    elif isinstance(first, Mapping) and {"logits", "pred_boxes"} <= first.keys():
        logits, boxes = (full_precision(first[key][0]) for key in ("logits", "pred_boxes"))
        return _from_queries(logits, boxes, model, frame)
    elif isinstance(first, Tensor) and first.ndim == 3 and _is_yolo_grid(first[0]):
        scores, labels = first[0, 4:].max(0)
        corners = box_convert(full_precision(first[0, :4].T), "cxcywh", "xyxy")
        return Detections(scores, first.shape[1] - 4, labels, corners, is_grid=True)
    raise SetupError(
        f"Cannot tell the boxes and scores in the model's output {describe(output)} for one image. "
        "Convert it with task=cw.Detection(output=...) to a dict with 'boxes' (xyxy, pixels), "
        "'scores' and 'labels', using PyTorch operations."
    )


def torchvision_classes(model: nn.Module) -> int | None:
    """How many labels one of torchvision's own detectors has. A wrapper might renumber them."""
    if not type(model).__module__.startswith("torchvision."):
        return None
    for path in _CLASS_COUNTS:
        with suppress(AttributeError):
            return int(attrgetter(path)(model))
    return None


def _is_yolo_grid(grid: Tensor) -> bool:
    """(4 + classes) × anchors: centre and size in pixels, then probabilities."""
    if len(grid) < 5 or not grid.numel():
        return False
    return not (((grid[4:] < 0) | (grid[4:] > 1)).any() or grid[:4].max() <= 1.5)


def _from_queries(
    logits: Tensor, boxes: Tensor, model: nn.Module, frame: tuple[int, int]
) -> Detections:
    """DETR has a softmax with a last class for 'no object'; its successors have sigmoids."""
    configs = (getattr(module, "config", None) for module in model.modules())
    num_labels = next((c.num_labels for c in configs if hasattr(c, "num_labels")), None)  # type: ignore[union-attr]
    if num_labels not in (logits.shape[1], logits.shape[1] - 1):
        raise SetupError(
            "The model gives 'logits' and 'pred_boxes', but no config.num_labels that tells "
            "whether the last class means 'no object'. Convert the output with task=cw.Detection("
            "output=...) to a dict with 'boxes' (xyxy, pixels), 'scores' and 'labels'."
        )
    classes = logits.sigmoid() if num_labels == logits.shape[1] else logits.softmax(1)[:, :-1]
    scores, labels = classes.max(1)
    corners = box_convert(boxes, "cxcywh", "xyxy") * boxes.new_tensor(frame[::-1] * 2)
    return Detections(scores, num_labels, labels, corners)
