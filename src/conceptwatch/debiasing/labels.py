"""The right labels for an image in which objects were erased or pasted."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from ..tasks import Annotation, Mask

# A box of which less stays in sight is no longer labelled.
_LEAST_VISIBLE = 0.25

#: A class, and an object's outline and box (xyxy).
Pasted = tuple[int, Mask, np.ndarray]


def after_erasing(
    annotation: Annotation, slots: Collection[int], hole: Mask, ground: int | None, has_boxes: bool
) -> Annotation:
    """Without these objects. The ``hole`` gets the class ``ground``, if it is of one."""
    rest = _covered(annotation, hole, has_boxes, slots)
    if ground is None:
        is_unlabelled = not (has_boxes or annotation.multilabel)
        return replace(rest, valid=rest.valid - hole) if is_unlabelled else rest
    return _with_objects(rest, [(ground, hole, np.array(hole.bbox))], has_boxes)


def after_pasting(annotation: Annotation, objects: Sequence[Pasted], has_boxes: bool) -> Annotation:
    region = Mask.union((outline for _, outline, _ in objects), annotation.size)
    return _with_objects(_covered(annotation, region, has_boxes), objects, has_boxes)


def _covered(
    annotation: Annotation, region: Mask, has_boxes: bool, gone: Collection[int] = ()
) -> Annotation:
    """Each box shrinks to what stays in sight of its object."""
    labels, boxes, outlines = [], [], []
    for slot, label in enumerate(annotation.labels):
        whole = annotation.region(slot)
        visible = whole - region
        if slot in gone or visible.area <= (_LEAST_VISIBLE * whole.area if has_boxes else 0):
            continue
        labels.append(label)
        boxes.append(annotation.boxes[slot] if visible.bbox == whole.bbox else visible.bbox)
        outlines.append(annotation.outlines[slot] and visible)
    return _of(annotation, labels, boxes, outlines)


def _with_objects(annotation: Annotation, objects: Sequence[Pasted], has_boxes: bool) -> Annotation:
    labels, boxes, outlines = [*annotation.labels], [*annotation.boxes], [*annotation.outlines]
    for label, outline, box in objects:
        # Segmentation has one object for each class.
        if not has_boxes and label in labels:
            slot = labels.index(label)
            outlines[slot] = merged = Mask.union(
                filter(None, (outlines[slot], outline)), outline.size
            )
            boxes[slot] = np.array(merged.bbox)
        else:
            labels.append(label)
            boxes.append(box)
            outlines.append(outline)
    valid = Mask.union([annotation.valid, *(outline for _, outline, _ in objects)], annotation.size)
    return replace(_of(annotation, labels, boxes, outlines), valid=valid)


def _of(
    annotation: Annotation,
    labels: Sequence[int],
    boxes: Sequence[object],
    outlines: Sequence[Mask | None],
) -> Annotation:
    corners = np.array(boxes, np.float32).reshape(-1, 4)
    return replace(annotation, labels=tuple(labels), boxes=corners, outlines=tuple(outlines))
