"""Hugging Face's transformers: DETR and its successors, and MaskFormer and its successors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import SetupError
from ...isolation import full_precision
from ..detections import Detections, from_queries
from ..rle import Size
from .base import Library


class HuggingFace(Library):
    def split(self, batch: Any) -> tuple[Any, Any] | None:
        """MaskFormer's labels are a plane for each class or object."""
        if not (isinstance(batch, Mapping) and {"mask_labels", "class_labels"} <= batch.keys()):
            return None
        images = {key: batch[key] for key in ("pixel_values", "pixel_mask") if key in batch}
        pairs = zip(batch["mask_labels"], batch["class_labels"], strict=True)
        return images, [{"masks": masks, "labels": labels} for masks, labels in pairs]

    def class_scores(self, output: Any) -> Tensor | None:
        """Each query's mask counts by its classes' probabilities. The last class means none."""
        if not (isinstance(output, Mapping) and "masks_queries_logits" in output):
            return None
        classes = full_precision(output["class_queries_logits"]).softmax(2)[..., :-1]
        masks = full_precision(output["masks_queries_logits"]).sigmoid()
        return torch.unflatten(classes.mT @ masks.flatten(2), 2, masks.shape[2:])

    def detections(
        self, output: Any, model: nn.Module, frames: Sequence[Size]
    ) -> list[Detections] | None:
        """DETR has a softmax with a last class for 'no object'; its successors have sigmoids."""
        if not (isinstance(output, Mapping) and {"logits", "pred_boxes"} <= output.keys()):
            return None
        logits = full_precision(output["logits"])
        configs: Any = (getattr(module, "config", None) for module in model.modules())
        count = next((each.num_labels for each in configs if hasattr(each, "num_labels")), None)
        if count not in (logits.shape[2], logits.shape[2] - 1):
            raise SetupError(
                "The model gives 'logits' and 'pred_boxes', but no config.num_labels that tells "
                "whether the last class means 'no object'. Convert the output with "
                "task=cw.Detection(output=...) to a dict with 'boxes' (xyxy, pixels), 'scores' and "
                "'labels'."
            )
        classes = logits.sigmoid() if count == logits.shape[2] else logits.softmax(2)[..., :-1]
        return from_queries(classes, output["pred_boxes"], frames)
