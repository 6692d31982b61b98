"""TorchGeo's segmentation, detection and instance segmentation tasks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from .base import Library, comes_from


class TorchGeo(Library):
    def split(self, batch: Any) -> tuple[Any, Any] | None:
        if not (isinstance(batch, Mapping) and isinstance(batch.get("image"), Tensor)):
            return None
        if "bbox_xyxy" in batch:
            names = {"boxes": "bbox_xyxy", "labels": "label", "masks": "mask"}
            return batch["image"], {new: batch[old] for new, old in names.items() if old in batch}
        # Several dates of one place have one mask, unlike the slices of a volume.
        masks = batch.get("mask")
        if batch["image"].ndim == 5 and isinstance(masks, Tensor) and masks.ndim == 3:
            return batch["image"].flatten(1, 2), masks
        return None

    def segmentation_options(self, module: nn.Module) -> dict[str, Any] | None:
        if not comes_from(module, "torchgeo"):
            return None
        settings: Any = module.hparams
        multilabel = True if settings.get("task") == "multilabel" else None
        return {"ignore_index": settings.get("ignore_index"), "multilabel": multilabel}
