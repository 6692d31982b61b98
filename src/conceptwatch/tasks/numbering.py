"""Whether masks number their classes as the model does. One mask alone cannot tell."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from ..batching import to_host
from ..errors import SetupError
from .batch import Annotation
from .prediction import Prediction
from .rle import decode_masks

_MAP_THEM = "map them to classes in task=cw.Segmentation(batch=...)"
# A class that so many images lack is not there at all.
_MANY_IMAGES = 50


class NumberingError(SetupError):
    """The masks' values do not fit the model's classes."""


@dataclass
class MaskValues:
    """The ``labels`` in so many images, and the values that were ``unknown`` and so ignored."""

    images: int = 0
    labels: set[int] = field(default_factory=set)
    unknown: set[int] = field(default_factory=set)

    def add(self, annotations: Iterable[Annotation]) -> MaskValues:
        for each in annotations:
            self.merge(MaskValues(1, set(each.labels), set(each.unknown_values)))
        return self

    def merge(self, other: MaskValues) -> None:
        self.images += other.images
        self.labels |= other.labels
        self.unknown |= other.unknown

    def check(self, outputs: int | None, is_complete: bool = True) -> None:
        """Unless ``is_complete``, further images may yet bring the classes that are missing."""
        if not self.unknown or not outputs:
            return
        held = f"The masks hold {sorted(self.unknown)[:8]}, but the model's classes are 0 to "
        held += f"{max(1, outputs - 1)}."
        ignore = f"task=cw.Segmentation(ignore_index={sorted(self.unknown)[:8]})"
        if len(self.unknown) > 1:
            raise NumberingError(
                f"{held} If they all mark pixels to ignore, pass {ignore}. Else {_MAP_THEM}."
            )
        if not is_complete or outputs == 1:
            return
        if outputs == 2 and self.labels <= {0}:
            raise NumberingError(
                f"{held} No mask has class 1. If that value marks the object, {_MAP_THEM}. If it "
                f"marks pixels to ignore, pass {ignore}."
            )
        has_all = len(self.labels) == outputs - 1 or self.images >= _MANY_IMAGES
        if self.may_start_at_one(outputs) and 0 not in self.labels and has_all:
            raise _from_one(outputs, "and no 0")

    def may_start_at_one(self, outputs: int | None) -> bool:
        return self.unknown == {outputs} and outputs != 1


def check_against_model(
    predictions: Sequence[Prediction], annotations: Sequence[Annotation]
) -> None:
    """Masks from 1 with 0 unlabelled look like masks from 0 with a last value for unlabelled."""
    counts = []
    for prediction, own in zip(predictions, annotations, strict=True):
        if slots := [slot for slot, label in enumerate(own.labels) if label]:
            regions = decode_masks([own.region(slot) for slot in slots], prediction.scores.device)
            for slot, region in zip(slots, regions, strict=True):
                said = [prediction.winners == own.labels[slot] - shift for shift in (0, 1)]
                counts.append((torch.stack(said) & region).sum((1, 2)) / region.sum())
    if len({label for own in annotations for label in own.labels}) > 1 and counts:
        as_they_are, shifted = to_host([torch.stack(counts).mean(0)])[0].tolist()
        outputs = len(predictions[0].scores)
        # An untrained model can say class 0 everywhere, which fits class 1 less one.
        says_several = any(len(each.winners.unique()) > 1 for each in predictions)
        if shifted > max(0.7, 5 * as_they_are) and says_several:
            raise _from_one(outputs, "and the model predicts each value less one")


def _from_one(outputs: int, sign: str) -> NumberingError:
    return NumberingError(
        f"The masks hold values up to {outputs} {sign}, so they seem to count from 1, while the "
        f"model's classes are 0 to {outputs - 1}. Subtract 1 in task=cw.Segmentation(batch=...). "
        f"If {outputs} marks pixels to ignore, pass task=cw.Segmentation(ignore_index={outputs})."
    )
