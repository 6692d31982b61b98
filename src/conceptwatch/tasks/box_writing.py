"""Writes labelled boxes in the form that the batch has them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchvision import tv_tensors
from torchvision.ops import box_convert
from torchvision.transforms.v2.functional import convert_bounding_box_format

from ..batching import on_device
from ..errors import SetupError
from .batch import Annotation
from .boxes import LABEL_KEYS, BoxFormat, has_plane_for_each_box
from .forms import BOX_KEYS, describe
from .rle import Size, decode_masks
from .writing import Changes

_PER_IMAGE = re.compile("(.*_)?(id|idx|index|size|shape)")


def write_boxes(
    changes: Changes,
    targets: Any,
    treated: Mapping[int, Annotation],
    count: int,
    box_format: BoxFormat | None,
) -> None:
    """``count`` is the number of the batch's images."""
    if isinstance(targets, Tensor):
        owners, *rest = targets.split([1, 1, 4], 1)
        columns = _yolo_rows(
            owners[:, 0], dict(zip(("cls", "bboxes"), rest, strict=True)), treated, box_format
        )
        changes.put(
            targets, torch.column_stack([columns[key] for key in ("batch_idx", "cls", "bboxes")])
        )
    elif isinstance(targets, Mapping) and "batch_idx" in targets:
        _write_yolo(changes, targets, treated, count, box_format)
    elif isinstance(targets, Mapping):
        _write_columns(changes, targets, treated, box_format)
    else:
        for place, annotation in treated.items():
            fields = _fields(targets[place], annotation, box_format)
            if changes.is_trial:
                _refuse_others(targets, fields)
            for key, values in fields.items():
                changes.put(targets[place][key], values)


def _fields(
    old: Mapping[str, Any], new: Annotation, box_format: BoxFormat | None
) -> dict[str, Tensor]:
    """One image's entries, for those keys of ``old`` that have one row an object."""
    corners, labels = torch.from_numpy(new.boxes), torch.tensor(new.labels, dtype=torch.long)
    key = next(key for key in BOX_KEYS if key in old)
    is_conventional = "class_labels" in old or "cls" in old
    layout = box_format or ("normalized_cxcywh" if is_conventional else "xyxy")
    if isinstance(old[key], tv_tensors.BoundingBoxes):
        boxes = convert_bounding_box_format(corners, "XYXY", old[key].format)
    else:
        scale, _, name = layout.rpartition("_")
        boxes = box_convert(corners, "xyxy", name)
        boxes = boxes / boxes.new_tensor(new.frame[::-1] * 2) if scale else boxes
    fields = {key: boxes, "area": torch.from_numpy(new.areas), "iscrowd": torch.zeros_like(labels)}
    fields |= {
        name: labels.view(-1, *np.shape(old[name])[1:]) for name in LABEL_KEYS if name in old
    }
    if "class_labels" in old and "size" in old:
        fields["size"] = torch.tensor(new.frame)
    if "masks" in old:
        # An image with no objects may have masks of no shape.
        shape = old["masks"].shape[1:] or new.size
        fields["masks"] = _planes(new, (shape[-2], shape[-1]), old["masks"].device).view(-1, *shape)
    return {name: values for name, values in fields.items() if name in old}


def _planes(annotation: Annotation, size: Size, device: torch.device) -> Tensor:
    if not annotation.labels:
        return torch.zeros(0, *size, dtype=torch.bool, device=device)
    whole, goal = ((0, 0, width, height) for height, width in (annotation.size, size))
    regions = map(annotation.region, range(len(annotation.labels)))
    return decode_masks([each.resize(whole, goal, size) for each in regions], device)


def _refuse_others(targets: Sequence[Mapping[str, Any]], written: Mapping[str, Tensor]) -> None:
    counts = [len(next(each[key] for key in BOX_KEYS if key in each)) for each in targets]
    for key, value in targets[0].items():
        columns: list[Any] = [each.get(key) for each in targets]
        lengths = [
            len(c) if isinstance(c, list) or getattr(c, "shape", None) else -1 for c in columns
        ]
        if lengths == counts and key not in written and not _PER_IMAGE.fullmatch(key):
            raise SetupError(
                f"A target has {key}: {describe(value)}, which a pasted object would lack. Only "
                "masks and boxes can be written. Drop it from the training batches, or leave "
                "ContextDebiasing out."
            )


def _write_columns(
    changes: Changes,
    columns: Mapping[str, Any],
    treated: Mapping[int, Annotation],
    box_format: BoxFormat | None,
) -> None:
    """Each key has a list, or a tensor whose spare rows have the label -1."""
    own = {
        key: columns[key] for key in (*BOX_KEYS, *LABEL_KEYS, "masks", "iscrowd") if key in columns
    }
    fields = {
        n: _fields({k: v[n] for k, v in own.items()}, new, box_format) for n, new in treated.items()
    }
    for key, column in own.items():
        entries = {place: each[key] for place, each in fields.items()}
        if isinstance(column, Tensor):
            rows = [
                on_device(entries.get(n, row), row.device).to(row) for n, row in enumerate(column)
            ]
            changes.put(column, pad_sequence(rows, True, -1 if key in LABEL_KEYS else 0))
        else:
            changes.put_entries(column, entries)


def _yolo_rows(
    owners: Tensor,
    columns: Mapping[str, Tensor],
    treated: Mapping[int, Annotation],
    box_format: BoxFormat | None,
) -> dict[str, Tensor]:
    """YOLO's rows of all images, in their order. The host has to read whose they are."""
    places = owners.cpu()
    new = {n: _fields(columns, own, box_format) for n, own in treated.items()}
    new_owners = torch.tensor([n for n, own in treated.items() for _ in own.labels]).to(places)
    kept = (~torch.isin(places, torch.tensor([*treated]).to(places))).nonzero()[:, 0]
    places, order = torch.cat([places[kept], new_owners]).sort(stable=True)
    kept, order = on_device(kept, owners.device), on_device(order, owners.device)
    rows = {
        key: torch.cat(
            [old[kept], *(on_device(each[key], old.device).to(old) for each in new.values())]
        )[order]
        for key, old in columns.items()
    }
    return rows | {"batch_idx": on_device(places, owners.device)}


def _write_yolo(
    changes: Changes,
    batch: Mapping[str, Any],
    treated: Mapping[int, Annotation],
    count: int,
    box_format: BoxFormat | None,
) -> None:
    owners, columns = batch["batch_idx"], {key: batch[key] for key in ("cls", "bboxes")}
    numbered = {"sem_masks": lambda own: own.labels}
    if "masks" in batch and has_plane_for_each_box(batch["masks"], owners, count):
        columns["masks"] = batch["masks"]
    else:
        numbered["masks"] = lambda own: range(1, len(own.labels) + 1)
    for key, rows in _yolo_rows(owners.flatten(), columns, treated, box_format).items():
        changes.put(batch[key], rows.view(-1, *batch[key].shape[1:]))
    for key in numbered.keys() & batch.keys():
        maps = {place: torch.zeros_like(batch[key][0]) for place in treated}
        for place, own in treated.items():
            planes = _planes(own, batch[key].shape[1:], maps[place].device)
            for plane, value in zip(planes, numbered[key](own), strict=True):
                maps[place].masked_fill_(plane, value)
        changes.put_entries(batch[key], maps)
