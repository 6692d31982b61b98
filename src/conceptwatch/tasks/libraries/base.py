"""What a library's conventions can say. Each answer is None where they do not apply."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ..detections import Detections
from ..rle import Size


class Library:
    """It goes by names and shapes, and never imports the library."""

    def images(self, given: Any) -> dict[str, Tensor] | None:
        """The library's container of images, as ``pixel_values`` and a mask of its ``padding``."""
        return None

    def split(self, batch: Any) -> tuple[Any, Any] | None:
        """Its batch as images and targets in a usual form, made of the batch's own tensors."""
        return None

    def segmentation_options(self, module: nn.Module) -> dict[str, Any] | None:
        """The arguments of ``Segmentation`` that its LightningModule implies."""
        return None

    def network_input(self, model: nn.Module, images: Tensor, inside: Tensor | None) -> Any:
        """What its model takes for these images. ``inside`` is false on padding."""
        return None

    def class_scores(self, output: Any) -> Tensor | None:
        """Its segmenter's output as images × classes × height × width."""
        return None

    def detections(
        self, output: Any, model: nn.Module, frames: Sequence[Size]
    ) -> list[Detections] | None:
        """Its detector's output, with one result for each image."""
        return None


def comes_from(value: object, package: str) -> bool:
    return any(kind.__module__.partition(".")[0] == package for kind in type(value).__mro__)
