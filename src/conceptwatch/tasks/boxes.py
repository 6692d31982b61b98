"""Reads labelled boxes in the forms that people have them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.ops import box_convert
from torchvision.transforms.v2.functional import convert_bounding_box_format

from ..errors import SetupError
from .batch import Annotation
from .forms import BOX_KEYS, describe
from .rle import Mask, encode_masks

BoxFormat = Literal[
    "xyxy", "xywh", "cxcywh", "normalized_xyxy", "normalized_xywh", "normalized_cxcywh"
]
LABEL_KEYS = ("labels", "class_labels", "cls", "label")
_PER_IMAGE_KEYS = (*BOX_KEYS, *LABEL_KEYS, "masks", "iscrowd")
MOST_OBJECTS = 10_000


def per_image(targets: Any, count: int) -> list[Mapping[str, Any]]:
    """The batch's targets as one dict an image."""
    if isinstance(targets, Tensor) and targets.ndim == 2 and targets.shape[1] == 6:
        targets = {"batch_idx": targets[:, 0], "cls": targets[:, 1], "bboxes": targets[:, 2:]}
    if isinstance(targets, Mapping) and {"batch_idx", "cls", "bboxes"} <= targets.keys():
        owners = targets["batch_idx"].flatten()
        if not torch.isin(owners, torch.arange(count).to(owners)).all():
            raise SetupError(
                f"YOLO targets must be rows of (image, class, cx, cy, w, h), but for {count} "
                f"images the first column holds {owners.unique().tolist()[:8]}."
            )
        if targets["bboxes"].shape[1:] == (5,):
            raise SetupError("The targets are rotated boxes, which are not supported.")
        own = [{key: targets[key][owners == i] for key in ("cls", "bboxes")} for i in range(count)]
        if isinstance(targets.get("masks"), Tensor):
            for target, masks in zip(
                own, _yolo_masks(targets["masks"], owners, count), strict=True
            ):
                target["masks"] = masks
        return [*own]
    if isinstance(targets, Mapping):
        columns = {key: targets[key] for key in _PER_IMAGE_KEYS if key in targets}
        if columns and all(len(column) == count for column in columns.values()):
            return [{key: column[i] for key, column in columns.items()} for i in range(count)]
    listed = isinstance(targets, list | tuple) and len(targets) == count
    if listed and all(isinstance(target, Mapping) for target in targets):
        return list(targets)
    raise SetupError(
        f"Expected a dict with 'boxes' and 'labels' for each of the {count} images, but the "
        f"targets are {describe(targets)}. Convert them with task=cw.Detection(batch=...)."
    )


def has_plane_for_each_box(masks: Tensor, owners: Tensor, count: int) -> bool:
    if len(masks) != len(owners) or len(masks) != count:
        return len(masks) == len(owners)
    # With one object in each image, the two forms are the same.
    return bool(masks.max() <= 1) and len(owners.unique()) < count


def _yolo_masks(masks: Tensor, owners: Tensor, count: int) -> list[Tensor]:
    """They are one plane an object, or one an image in which its objects are numbered from 1."""
    owned = [owners == image for image in range(count)]
    if has_plane_for_each_box(masks, owners, count):
        return [masks[own] for own in owned]
    if len(masks) != count:
        raise SetupError(
            f"YOLO masks are {describe(masks)}, which is neither one for each of the {count} "
            f"images nor for each of the {len(owners)} boxes. Drop them in "
            "task=cw.Detection(batch=...)."
        )
    numbers = (torch.arange(1, int(own.sum()) + 1, device=masks.device) for own in owned)
    return [plane == own[:, None, None] for plane, own in zip(masks, numbers, strict=True)]


def read_boxes(
    target: Mapping[str, Any], blank: Annotation, box_format: BoxFormat | None
) -> Annotation:
    """One image's target. Crowds are ignored. Boxes with no area and padding rows are left out."""
    given = next((target[key] for key in BOX_KEYS if key in target), None)
    classes = next((target[key] for key in LABEL_KEYS if key in target), None)
    if given is None or classes is None:
        raise SetupError(
            f"A target needs 'boxes' and 'labels', but it is {describe(target)}. Convert it with "
            "task=cw.Detection(batch=...)."
        )
    boxes, labels = torch.as_tensor(given).cpu(), torch.as_tensor(classes).flatten().long().cpu()
    if boxes.numel() != 4 * len(labels) or (boxes.numel() and boxes.shape[-1] != 4):
        raise SetupError(
            f"A target has boxes {describe(boxes)} and {len(labels)} labels. Each label needs one "
            "row of 4 coordinates; rotated boxes are not supported."
        )
    keep = labels >= 0
    is_crowd = torch.zeros_like(keep)
    if "iscrowd" in target:
        # Some COCO files hold it as text.
        flags = target["iscrowd"]
        flags = flags if isinstance(flags, Tensor) else torch.tensor(np.array(flags, int))
        is_crowd = flags.flatten().cpu() != 0
    if (count := int(keep.sum())) > MOST_OBJECTS:
        raise SetupError(
            f"An image has {count:,} boxes, and the limit is {MOST_OBJECTS:,}. Validate on tiles "
            "of it."
        )
    if isinstance(given, tv_tensors.BoundingBoxes):
        corners = _from_tv_tensor(given, blank.size).cpu()[keep]
    else:
        # Hugging Face's and YOLO's own keys come with their own format.
        conventional = "class_labels" in target or "cls" in target
        known = box_format or ("normalized_cxcywh" if conventional else None)
        corners = _to_corners(boxes.float().reshape(-1, 4)[keep], known, blank.frame)
    has_area = (corners[:, 2:] > corners[:, :2]).all(1)
    slots = keep.nonzero()[has_area, 0].tolist()
    outlines = _outlines(target.get("masks"), len(labels), blank, is_yolo="cls" in target)
    every = replace(
        blank,
        labels=tuple(labels[slots].tolist()),
        boxes=corners[has_area].detach().numpy(),
        outlines=tuple(outlines[slot] for slot in slots),
    )
    return _without_crowds(every, is_crowd[slots].numpy()) if is_crowd[slots].any() else every


def _without_crowds(every: Annotation, is_crowd: np.ndarray) -> Annotation:
    crowds, single = (np.flatnonzero(each).tolist() for each in (is_crowd, ~is_crowd))
    crowded, taken = (Mask.union(map(every.region, own), every.size) for own in (crowds, single))
    return replace(
        every,
        valid=every.valid - (crowded - taken),
        labels=tuple(every.labels[slot] for slot in single),
        boxes=every.boxes[single],
        outlines=tuple(every.outlines[slot] for slot in single),
    )


def frame_of(target: Mapping[str, Any], unpadded: tuple[int, int]) -> tuple[int, int]:
    """The height and width that normalised coordinates refer to."""
    if "class_labels" in target and "size" in target:
        height, width = torch.as_tensor(target["size"]).tolist()
        return int(height), int(width)
    return unpadded


def _from_tv_tensor(boxes: tv_tensors.BoundingBoxes, size: tuple[int, int]) -> Tensor:
    if boxes.canvas_size[0] > size[0] or boxes.canvas_size[1] > size[1]:
        raise SetupError(
            f"The boxes are for a canvas of {tuple(boxes.canvas_size)}, but their image is {size}. "
            "Pass them through the same transform as the image."
        )
    plain = boxes.as_subclass(Tensor).float().reshape(-1, 4)
    corners: Tensor = convert_bounding_box_format(plain, boxes.format, "XYXY")
    return corners


def _to_corners(boxes: Tensor, box_format: BoxFormat | None, frame: tuple[int, int]) -> Tensor:
    if not len(boxes):
        return boxes
    if not boxes.isfinite().all():
        raise SetupError("A box has NaN or infinite coordinates. Remove it from the targets.")
    fix = "Name the format with task=cw.Detection(box_format=...):"
    example = [round(value, 3) for value in boxes[boxes.abs().amax(1).argmax()].tolist()]
    if box_format is None and 0 < boxes.max() <= 1.5:
        raise SetupError(
            f"Boxes such as {example} look normalised, and could be corners or centre and size. "
            f"{fix} 'normalized_xyxy', 'normalized_xywh' or 'normalized_cxcywh' (YOLO)."
        )
    scale, _, layout = (box_format or "xyxy").rpartition("_")
    if scale and boxes.max() > 1.5:
        raise SetupError(
            f"Boxes such as {example} were expected as {box_format!r}, but look like pixels. "
            f"{fix} 'xyxy', 'xywh' or 'cxcywh'."
        )
    corners: Tensor = box_convert(boxes, layout, "xyxy")
    inverted = (corners[:, 2:] < corners[:, :2]).any(1)
    if inverted.any():
        raise SetupError(
            f"The box {boxes[inverted][0].tolist()} ends before it starts, so it is not {layout}. "
            f"{fix} 'xywh' (COCO), 'cxcywh' or 'xyxy'."
        )
    return corners * corners.new_tensor(frame[::-1] * 2) if scale else corners


def _outlines(given: Any, count: int, blank: Annotation, is_yolo: bool) -> list[Mask | None]:
    """An empty instance mask says nothing, so its box stands in."""
    if given is None or not count:
        return [None] * count
    masks, size = torch.as_tensor(given).as_subclass(Tensor), blank.size
    if is_yolo and masks.ndim == 3 and len(masks) == count:
        # YOLO keeps them at a fraction of the image's size.
        small, whole = (0, 0, masks.shape[2], masks.shape[1]), (0, 0, size[1], size[0])
        resized = (mask.resize(small, whole, size) & blank.inside for mask in encode_masks(masks))
        return [outline if outline.area else None for outline in resized]
    if masks.shape not in ((count, *size), (count, 1, *size)):
        raise SetupError(
            f"A target's masks are {describe(masks)}, but its {count} boxes need {(count, *size)}. "
            "Resize them with the image, or drop them in task=cw.Detection(batch=...)."
        )
    outlines = (mask & blank.inside for mask in encode_masks(masks.reshape(count, *size)))
    return [outline if outline.area else None for outline in outlines]
