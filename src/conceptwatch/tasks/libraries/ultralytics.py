"""ultralytics: YOLOv5 to YOLO26, with or without masks, key points or NMS."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import SetupError
from ...isolation import full_precision
from ..detections import Detections, from_grid
from ..rle import Size
from .base import Library, comes_from


class Ultralytics(Library):
    def network_input(self, model: nn.Module, images: Tensor, inside: Tensor | None) -> Any:
        """Its batches hold bytes, which its own trainer scales."""
        if images.dtype != torch.uint8 or not comes_from(model, "ultralytics"):
            return None
        return images.to(next(model.parameters()).dtype) / 255

    def detections(
        self, output: Any, model: nn.Module, frames: Sequence[Size]
    ) -> list[Detections] | None:
        heads = (
            m for m in model.modules() if "reg_max" in vars(m) and comes_from(m, "ultralytics")
        )
        head: Any = next(heads, None)
        while isinstance(output, list | tuple) and output:
            output = output[0]
        if head is None or not isinstance(output, Tensor) or output.ndim != 3:
            return None
        if hasattr(head, "ne"):
            raise SetupError("The model predicts rotated boxes, which are not supported.")
        # Mask coefficients or key points may follow.
        if not getattr(head, "end2end", False):
            return from_grid(output[:, : 4 + head.nc])
        rows = full_precision(output)
        return [Detections(own[:, 4], head.nc, own[:, 5].long(), own[:, :4]) for own in rows]
