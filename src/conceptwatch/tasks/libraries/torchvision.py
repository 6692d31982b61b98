"""torchvision's detectors, whose output does not say how many classes they have."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any

from torch import nn

from ..detections import Detections, from_dicts
from ..rle import Size
from .base import Library

# In RetinaNet and FCOS, in SSD, and in the R-CNNs.
_CLASS_COUNTS = (
    "head.classification_head.num_classes",
    "head.classification_head.num_columns",
    "roi_heads.box_predictor.cls_score.out_features",
)


class Torchvision(Library):
    def detections(
        self, output: Any, model: nn.Module, frames: Sequence[Size]
    ) -> list[Detections] | None:
        # A wrapper or a subclass might renumber the classes.
        is_own = type(model).__module__.startswith("torchvision.")
        if is_own and (found := from_dicts(output, len(frames))):
            for path in _CLASS_COUNTS:
                with suppress(AttributeError):
                    count = int(attrgetter(path)(model))
                    return [replace(each, num_classes=count) for each in found]
        return None
