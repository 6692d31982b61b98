"""Reads segmentation masks in the forms that people have them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..errors import SetupError
from .batch import Annotation
from .forms import describe
from .rle import Mask, decode_masks, encode_masks, encode_values


def channels_first(mask: Tensor, size: tuple[int, int]) -> Tensor:
    """One image's mask as channels × height × width."""
    if mask.shape == size:
        return mask[None]
    if mask.ndim == 3 and mask.shape[1:] == size:
        return mask
    if mask.ndim == 3 and mask.shape[:2] == size:
        return mask.permute(2, 0, 1)
    raise SetupError(
        f"A mask is {describe(mask)}, but its image is {size[0]}×{size[1]} (height × width). "
        f"Masks must have the size of their images: resize them to {size} with nearest-neighbour "
        "interpolation, in the data set or in task=cw.Segmentation(batch=...)."
    )


def read_planes(target: Mapping[str, Tensor], size: tuple[int, int]) -> Tensor:
    """One plane for each of some ``labels``, as class indices. A pixel in none is unlabelled."""
    planes, labels = target["masks"], target["labels"]
    if not len(labels):
        return torch.full(size, -1)
    strongest, places = planes.max(0)
    return labels.to(planes.device)[places].where(strongest > 0.5, -1)


def read_mask(
    mask: Tensor,
    blank: Annotation,
    num_outputs: int,
    ignore: Collection[int] | None,
    multilabel: bool | None,
    has_ones: bool,
) -> Annotation:
    """One object for each class in ``mask``, for a model with ``num_outputs`` channels."""
    planes = channels_first(mask.as_subclass(Tensor), blank.size)
    unknown: Collection[int] = ()
    if len(planes) > 1:
        regions, valid = _from_channels(planes, num_outputs, ignore, multilabel)
    elif num_outputs == 1:
        regions, valid, unknown = _from_binary(planes[0], ignore, has_ones)
    else:
        regions, valid, unknown = _from_indices(planes[0], num_outputs, ignore)
    if blank.has_pixel_mask:
        regions = {label: region & blank.inside for label, region in regions.items()}
    regions = {label: region for label, region in regions.items() if region.area}
    return replace(
        blank,
        valid=valid & blank.inside,
        labels=tuple(regions),
        boxes=np.array([region.bbox for region in regions.values()], np.float32).reshape(-1, 4),
        outlines=tuple(regions.values()),
        multilabel=num_outputs == 1 or bool(multilabel),
        unknown_values=tuple(unknown) if ignore is None else (),
    )


def written_mask(old: Tensor, annotation: Annotation, ignore: Sequence[int] | None) -> Tensor:
    """The reverse of ``read_mask``, in the form of ``old``."""
    mask = old.new_zeros(old.shape).as_subclass(Tensor)
    planes, slots = channels_first(mask, annotation.size), range(len(annotation.labels))
    valid, *regions = decode_masks([annotation.valid, *map(annotation.region, slots)], old.device)
    for value in [*(ignore or annotation.unknown_values)][:1]:
        # One-hot masks leave a class that is ignored empty.
        if len(planes) == 1 or value not in range(len(planes)):
            planes.masked_fill_(~valid, value)
    for label, region in zip(annotation.labels, regions, strict=True):
        if len(planes) == 1:
            planes.masked_fill_(region, label)
        else:
            planes[label].masked_fill_(region, 1)
    return mask


def _from_indices(
    mask: Tensor, num_outputs: int, ignore: Collection[int] | None
) -> tuple[dict[int, Mask], Mask, Collection[int]]:
    """Each class's region, the pixels that are not ignored, and the values that are."""
    size, (runs, run_values) = (mask.shape[0], mask.shape[1]), encode_values(mask)
    values = np.unique(run_values).tolist()
    if fractions := [value for value in values if not float(value).is_integer()]:
        raise SetupError(
            f"A mask holds {fractions[0]:.4g}, which is no class index. It was probably scaled "
            "by ToTensor or resized with smoothing: load it as integers and resize it with "
            "nearest-neighbour interpolation, or convert it in task=cw.Segmentation(batch=...)."
        )
    present = [int(value) for value in values]
    ignored = _ignored(present, range(num_outputs), ignore)
    regions = {value: Mask(size, runs[run_values == value]) for value in present}
    unlabelled = Mask.union((regions.pop(value) for value in present if value in ignored), size)
    return regions, Mask.full(size) - unlabelled, ignored


def _from_binary(
    mask: Tensor, ignore: Collection[int] | None, has_ones: bool
) -> tuple[dict[int, Mask], Mask, Collection[int]]:
    outside = _values_outside_unit(mask)
    if ignore is None and not has_ones and any(value > 1 for value in outside):
        raise SetupError(
            f"The model has one output channel, and the masks hold {outside} but no 1. If "
            f"{outside[-1]} marks pixels to ignore, pass task=cw.Segmentation(ignore_index="
            f"{outside[-1]}). If it marks the object, pass task=cw.Segmentation(batch=lambda "
            "batch: (batch[0], batch[1] > 0))."
        )
    if ignore is None and 2 in outside:
        raise SetupError(
            f"The model has one output channel, but a mask holds the classes {outside}. Make it "
            "binary in task=cw.Segmentation(batch=...), or name what to leave out with "
            "ignore_index=."
        )
    ignored = _ignored(outside, range(2), ignore)
    valid = _none_of(mask, ignored)
    region, kept = encode_masks(torch.stack([valid & (mask > 0.5), valid]))
    return {1: region}, kept, ignored


def _from_channels(
    mask: Tensor, num_outputs: int, ignore: Collection[int] | None, multilabel: bool | None
) -> tuple[dict[int, Mask], Mask]:
    if len(mask) != num_outputs:
        raise SetupError(
            f"A mask has {len(mask)} channels, but the model has {num_outputs} outputs. Give one "
            "channel an output, or class indices, through task=cw.Segmentation(batch=...). A "
            "colour-coded mask has to be converted to indices."
        )
    outside = _values_outside_unit(mask)
    if ignore is None and any(value > 1 for value in outside):
        raise SetupError(
            f"A mask with one channel a class holds {outside}. Scale it to 0 and 1 in "
            "task=cw.Segmentation(batch=...), or name what to leave out with ignore_index=."
        )
    ignored = _ignored(outside, range(2), ignore)
    valid = _none_of(mask, [value for value in ignored if value in outside]).all(0)
    weights = mask.float()
    if multilabel is None and ((weights.sum(0) - 1).abs() > 0.05)[valid].any():
        raise SetupError(
            "A mask has one channel a class, but some pixels have no class or several. If each "
            "output is a yes or no of its own, pass task=cw.Segmentation(multilabel=True). If "
            "classes exclude each other and empty pixels are unlabelled, pass multilabel=False."
        )
    if multilabel:
        planes = weights > 0.5
    else:
        strongest, labels = weights.max(0)
        valid &= (strongest > 0) & _none_of(labels, ignore or ())
        planes = labels == torch.arange(num_outputs, device=mask.device)[:, None, None]
    *regions, kept = encode_masks(torch.cat([planes & valid, valid[None]]))
    return {k: region for k, region in enumerate(regions) if k not in (ignore or ())}, kept


def _values_outside_unit(mask: Tensor) -> list[int]:
    values = mask.float()
    if values.isnan().any():
        raise SetupError("A mask holds NaN. Replace it with a value that ignore_index= names.")
    return [int(value) for value in values[(values < 0) | (values > 1)].round().unique().tolist()]


def _ignored(present: list[int], classes: range, ignore: Collection[int] | None) -> Collection[int]:
    """The values to ignore. One value that the model cannot predict can mean nothing else."""
    unknown = [value for value in present if value not in classes and value not in (ignore or ())]
    if len(unknown) > (ignore is None):
        raise SetupError(
            f"A mask holds {unknown[:8]}, but the model's classes are 0 to {classes[-1]}. If these "
            f"mark pixels to ignore, pass task=cw.Segmentation(ignore_index="
            f"{[*(ignore or ()), *unknown[:8]]}); otherwise map them to classes with batch=."
        )
    return unknown if ignore is None else ignore


def _none_of(mask: Tensor, values: Collection[int]) -> Tensor:
    # Compared as floats: in a uint8 mask, -1 would wrap around to 255.
    floats, allowed = mask.float(), torch.ones_like(mask, dtype=torch.bool)
    for value in values:
        allowed &= floats != value
    return allowed
