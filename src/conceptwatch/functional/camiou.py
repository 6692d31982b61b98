"""CAMIoU: equations 6 to 9 of the Crown-CAM paper (Marvasti-Zadeh et al., 2023)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms.v2.functional import convert_bounding_box_format

from ..errors import SetupError
from .regions import box_region
from .terms import mean_compute, mean_terms

FIGURES = ("fg", "bg")


def cam_iou(
    cams: Tensor | Sequence[Tensor],
    targets: Any,
    threshold: float = 0.4,
    ignore_index: int | None = None,
) -> dict[str, Tensor]:
    """How well the maps cover the objects (``fg``) and the background (``bg``, lower is better).

    Each is the mean over the images of an intersection over union. An empty union is left out.

    Args:
        cams: one map an image, height × width in [0, 1].
        targets: for each image a dict with ``boxes`` (xyxy in pixels, or ``tv_tensors``), or a
            mask that is 0 on the background. Boxes that are ``iscrowd`` are ignored.
        threshold: a pixel with at least this value counts as covered (equation 6).
        ignore_index: the mask value of pixels that are neither.

    Example:
        >>> cams = torch.tensor([[[1.0, 0.5, 0.0, 0.0]]])
        >>> cam_iou(cams, [{"boxes": torch.tensor([[0, 0, 1, 1]])}])
        {'fg': tensor(0.5000), 'bg': tensor(0.2500)}
    """
    return _cam_iou_compute(_cam_iou_update(cams, targets, threshold, ignore_index).sum(0))


def check_threshold(threshold: float) -> None:
    if not 0 < threshold <= 1:
        raise SetupError(f"threshold must be in (0, 1], such as 0.4, not {threshold}.")


def overlaps(cam: Tensor, foreground: Tensor, valid: Tensor, threshold: float) -> Tensor:
    """Equations 8 and 9 for one image. NaN where the union is empty."""
    salient, sides = (cam >= threshold) & valid, torch.stack([foreground, ~foreground]) & valid
    return (salient & sides).sum((1, 2)) / (salient | sides).sum((1, 2))


def _cam_iou_update(
    cams: Tensor | Sequence[Tensor], targets: Any, threshold: float, ignore_index: int | None
) -> Tensor:
    """images × 2 (fg, bg) × 2: their ``mean_terms``."""
    check_threshold(threshold)
    if not isinstance(cams, Tensor | list | tuple) or not all(map(torch.is_tensor, cams)):
        raise SetupError(
            f"cams must be one method's maps, such as cw.cam.compute(...)['score_cam'], not a "
            f"{type(cams).__name__}."
        )
    if not isinstance(targets, Tensor | list | tuple) or len(cams) != len(targets):
        raise SetupError(f"Give a list with one target for each of the {len(cams)} maps.")
    rows = []
    for cam, target in zip(cams, targets, strict=True):
        plane = cam[0] if cam.ndim == 3 and len(cam) == 1 else cam
        if plane.ndim != 2:
            raise SetupError(f"A map must be height × width, but its shape is {tuple(cam.shape)}.")
        if not ((plane >= 0) & (plane <= 1)).all():
            raise SetupError(
                f"A map runs from {float(plane.min()):.3g} to {float(plane.max()):.3g}. Scale each "
                "to [0, 1], as the functions in cw.cam do."
            )
        rows.append(overlaps(plane, *_foreground(target, plane, ignore_index), threshold))
    return mean_terms(torch.stack(rows) if rows else torch.zeros(0, 2))


def _cam_iou_compute(totals: Tensor) -> dict[str, Tensor]:
    return dict(zip(FIGURES, mean_compute(totals).unbind(-1), strict=True))


def _foreground(target: Any, cam: Tensor, ignore_index: int | None) -> tuple[Tensor, Tensor]:
    """Equation 7, and the pixels that are not ignored."""
    everywhere = torch.ones_like(cam, dtype=torch.bool)
    if isinstance(target, Mapping) and "boxes" in target:
        corners, size = _corners(target["boxes"]).to(cam.device), (cam.shape[0], cam.shape[1])
        flags = target.get("iscrowd", [0] * len(corners))
        is_crowd = torch.tensor([int(flag) for flag in flags], device=cam.device) != 0
        has_area = (corners[:, 2:] > corners[:, :2]).all(1)
        objects, crowds = (
            box_region(corners[has_area & own], size) for own in (~is_crowd, is_crowd)
        )
        return objects, objects | ~crowds
    if not isinstance(target, Tensor) or target.shape[-2:] != cam.shape or target.ndim > 3:
        shown = tuple(target.shape) if isinstance(target, Tensor) else type(target).__name__
        raise SetupError(
            f"A target must be a dict with 'boxes' or a mask of its map's size {tuple(cam.shape)}, "
            f"not {shown}."
        )
    masks = target.as_subclass(Tensor).to(cam.device).float().reshape(-1, *cam.shape)
    return (masks > 0.5).any(0), everywhere if ignore_index is None else (
        masks != ignore_index
    ).all(0)


def _corners(boxes: Any) -> Tensor:
    corners = torch.as_tensor(boxes).as_subclass(Tensor).float()
    if corners.numel() and corners.shape[-1] != 4:
        raise SetupError(f"Boxes must be objects × 4, not {tuple(corners.shape)}.")
    corners = corners.reshape(-1, 4)
    if isinstance(boxes, tv_tensors.BoundingBoxes):
        corners = convert_bounding_box_format(corners, boxes.format, "XYXY")
    is_normalised = corners.numel() and corners.max() <= 1.5 and corners.frac().any()
    if is_normalised or not (corners.isfinite().all() and (corners[:, 2:] >= corners[:, :2]).all()):
        raise SetupError(
            f"Boxes must be xyxy in the map's pixels, and {corners[:3].tolist()} are not. Convert "
            "them with torchvision.ops.box_convert, and scale them if they are normalised."
        )
    return corners
