"""Roboflow's RF-DETR."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ...isolation import full_precision
from ..detections import Detections, from_queries
from ..rle import Size
from .base import Library, comes_from


class RFDETR(Library):
    def images(self, given: Any) -> dict[str, Tensor] | None:
        """Its mask is true on the padding."""
        if not (comes_from(given, "rfdetr") and hasattr(given, "tensors")):
            return None
        masks = {} if given.mask is None else {"padding": given.mask}
        return {"pixel_values": given.tensors, **masks}

    def split(self, batch: Any) -> tuple[Any, Any] | None:
        """Its boxes are normalised centres and sizes, as under Hugging Face's ``class_labels``."""
        images = self.images(batch[0]) if isinstance(batch, list | tuple) and batch else None
        if images is None:
            return None
        return images, [{**target, "class_labels": target["labels"]} for target in batch[1]]

    def network_input(self, model: nn.Module, images: Tensor, inside: Tensor | None) -> Any:
        if inside is None or not comes_from(model, "rfdetr"):
            return None
        # Its container is at hand in the module that defines the model.
        return sys.modules[type(model).__module__].NestedTensor(images, ~inside)

    def detections(
        self, output: Any, model: nn.Module, frames: Sequence[Size]
    ) -> list[Detections] | None:
        if not (isinstance(output, Mapping) and "pred_logits" in output):
            return None
        if not any(comes_from(module, "rfdetr") for module in model.modules()):
            return None
        classes = full_precision(output["pred_logits"]).sigmoid()
        return from_queries(classes, output["pred_boxes"], frames)
