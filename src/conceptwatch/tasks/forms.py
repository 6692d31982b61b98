"""Finds the images and the targets in a data loader's batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten
from torchvision.tv_tensors import TVTensor, wrap

from ..batching import to_host
from ..errors import SetupError
from .batch import Annotation, Batch
from .rle import Mask, encode_masks

IMAGE_KEYS = frozenset({"image", "images", "img", "imgs", "pixel_values", "x", "input", "inputs"})
_TARGET_KEYS = frozenset(
    {"mask", "masks", "label", "labels", "target", "targets", "y", "gt", "seg", "segmentation"}
    | {"annotation", "annotations"}
)
BOX_KEYS = ("boxes", "bboxes")
#: Channels × height × width. Three channels of 6,688 × 6,688 pixels just fit.
MOST_VALUES = 2**27


def describe(value: Any, depth: int = 3) -> str:
    """The structure of ``value`` in one line, for error messages."""
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if depth and isinstance(value, Mapping):
        entries = [f"{key!r}: {describe(item, depth - 1)}" for key, item in value.items()]
        return "{" + ", ".join(entries[:12] + ["…"] * (len(entries) > 12)) + "}"
    if depth and isinstance(value, list | tuple):
        items = [describe(item, depth - 1) for item in value[:4]]
        return "[" + ", ".join(items + [f"… {len(value)} in all"] * (len(value) > 4)) + "]"
    return type(value).__name__


def split_batch(batch: Any) -> tuple[Any, Any]:
    """(images, targets). File names, indices and the like are passed over."""
    if isinstance(batch, Mapping):
        found = {key: value for key, value in batch.items() if _is_data(value)}
        images = [key for key in found if str(key).lower() in IMAGE_KEYS]
        targets = [key for key in found if str(key).lower() in _TARGET_KEYS]
        if not images and len(found) == 2:
            images = [key for key in found if key not in targets and _is_floats(found[key])]
        if len(images) == 1:
            image = batch[images[0]]
            if "pixel_mask" in batch:
                image = {"pixel_values": image, "pixel_mask": batch["pixel_mask"]}
            if any(key in batch for key in BOX_KEYS):
                return image, batch
            others = targets or [key for key in found if key not in (images[0], "pixel_mask")]
            if len(others) == 1:
                return image, batch[others[0]]
    elif isinstance(batch, list | tuple):
        items = [item for item in batch if _is_data(item)]
        if len(items) == 2:
            return items[0], items[1]
    parts = list(batch.values()) if isinstance(batch, Mapping) else batch
    tensors = (
        [each for each in parts if isinstance(each, Tensor)]
        if isinstance(parts, list | tuple)
        else []
    )
    if len(tensors) == 2 and tensors[0].ndim == 4 and tensors[1].ndim in (1, 2):
        raise SetupError(
            f"The batch {describe(batch)} has no masks or boxes, like a classifier's. Classifiers "
            "are not supported, only segmentation and detection models."
        )
    raise SetupError(
        f"Cannot tell the images and the targets in the batch {describe(batch)}. Say which they "
        "are with task=cw.Segmentation(batch=lambda batch: (images, masks)), or the same "
        "argument of cw.Detection."
    )


def _is_floats(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 4 and value.is_floating_point()


def _is_data(value: Any) -> bool:
    """Whether ``value`` could be a batch of images, masks or boxes."""
    if isinstance(value, Tensor):
        return value.ndim >= 3 or (value.ndim == 2 and value.shape[1] == 6)
    if isinstance(value, list | tuple):
        return bool(value) and all(
            has_boxes(item) or (isinstance(item, Tensor) and item.ndim >= 2) for item in value
        )
    return has_boxes(value)


def has_boxes(value: Any) -> bool:
    return isinstance(value, Mapping) and any(key in value for key in BOX_KEYS)


def has_planes(value: Any) -> bool:
    """Whether it is one image's masks with their labels, and no boxes."""
    return (
        isinstance(value, Mapping) and {"masks", "labels"} <= value.keys() and not has_boxes(value)
    )


def read_images(images: Any) -> Batch:
    """A batch with no labelled objects. It shares its memory with ``images``."""
    pixel_masks = None
    if isinstance(images, Mapping) and "pixel_values" in images:
        pixel_masks = ~images["padding"] if "padding" in images else images.get("pixel_mask")
        images = images["pixel_values"]
    as_list = isinstance(images, list | tuple)
    if isinstance(images, Tensor) and images.ndim == 5:
        raise SetupError(
            f"The images {describe(images)} are volumes, which are not supported. For a model that "
            "works on slices or dates, give it those as (N, C, H, W)."
        )
    if not (as_list or isinstance(images, Tensor)) or not all(
        isinstance(image, Tensor) and image.ndim == 3 for image in images
    ):
        raise SetupError(
            "The images must be one tensor (N, C, H, W) or a list of tensors (C, H, W), but they "
            f"are {describe(images)}. For one image, pass image[None]; for an unusual batch, "
            "give the task a batch= function."
        )
    plain = [image.as_subclass(Tensor).detach() for image in images]
    masks: Any = [None] * len(plain)
    if pixel_masks is not None:
        masks = to_host([mask != 0 for mask in pixel_masks])
    return Batch(plain, list(map(_blank_annotation, plain, masks)), as_list)


def _blank_annotation(image: Tensor, pixel_mask: Tensor | None) -> Annotation:
    if image.numel() > MOST_VALUES:
        raise SetupError(
            f"An image is {describe(image)}, and the limit is {MOST_VALUES:,} values. Validate on "
            "tiles of it."
        )
    size = image.shape[1], image.shape[2]
    inside = Mask.full(size) if pixel_mask is None else encode_masks(pixel_mask[None])[0]
    left, top, right, bottom = inside.bbox
    return Annotation(inside, inside, (bottom - top, right - left), pixel_mask is not None)


def targets_on_host(targets: Any) -> Any:
    """Read from the device at once. Masks of many planes are cheaper to encode where they are."""

    def is_small(leaf: Any) -> bool:
        if not isinstance(leaf, Tensor):
            return False
        return leaf.ndim < 3 or leaf.shape[0] == 1 or leaf.shape[-1] == 1 or leaf.numel() < 2**16

    leaves, structure = tree_flatten(targets)
    moved = [place for place, leaf in enumerate(leaves) if is_small(leaf)]
    for place, copy in zip(moved, to_host([leaves[place] for place in moved]), strict=True):
        old = leaves[place]
        leaves[place] = wrap(copy, like=old) if isinstance(old, TVTensor) else copy
    return tree_unflatten(leaves, structure)
