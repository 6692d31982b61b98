"""Object detection: one object for each labelled box that the model finds."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torchvision.ops import batched_nms, box_iou

from ..errors import SetupError
from ..functional.regions import box_region
from .base import Match, Prediction, Sample, Target, Task
from .batches import unpack_images
from .boxes import BoxFormat, frame_of, per_image, read_boxes
from .detections import Detections, read_detections, torchvision_classes

_CONFIDENT = 0.25


@dataclass(frozen=True)
class BoxedSample(Sample):
    corners: Tensor
    labels: Tensor
    masks: Tensor | None
    frame: tuple[int, int]

    @property
    def has_outlines(self) -> bool:
        return self.masks is not None


class Detection(Task):
    """An object is a predicted box matched to a labelled box of its class.

    Args:
        box_format: the format of plain labelled boxes. By default they are ``"xyxy"`` in pixels,
            and ``"normalized_cxcywh"`` under YOLO's and Hugging Face's own keys.
        min_iou: the overlap that makes a match.
        min_score: predictions with a lower score are not objects.
        batch: ``batch → (images, targets)``, for an unusual batch.
        forward: ``(model, images) → output``, for a model that needs more than ``model(images)``.
        output: ``output → {"boxes", "scores", "labels"}`` for a batch of one image, for an
            unusual output. Boxes are xyxy in the pixels of the image as it was given.
    """

    has_boxes = True

    def __init__(
        self,
        *,
        box_format: BoxFormat | None = None,
        min_iou: float = 0.5,
        min_score: float = 0.05,
        batch: Callable[[Any], tuple[Any, Any]] | None = None,
        forward: Callable[[nn.Module, Any], Any] | None = None,
        output: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(batch, forward, output)
        if box_format not in (None, *get_args(BoxFormat)):
            raise SetupError(
                f"box_format must be one of {get_args(BoxFormat)}, not {box_format!r}."
            )
        if not (0 < min_iou <= 1 and 0 <= min_score <= 1):
            raise SetupError(
                f"min_iou must be in (0, 1] and min_score in [0, 1], not {min_iou} and {min_score}."
            )
        self.box_format, self.min_iou, self.min_score = box_format, min_iou, min_score

    def samples(self, images: Any, targets: Any) -> list[Sample]:
        unpacked = unpack_images(images)
        samples: list[Sample] = []
        for (image, listed, pixel_mask), target in zip(
            unpacked, per_image(targets, len(unpacked)), strict=True
        ):
            size = image.shape[-2], image.shape[-1]
            boxes = read_boxes(target, size, pixel_mask, self.box_format)
            corners, labels = boxes.corners.to(image.device), boxes.labels.to(image.device)
            masks = None if boxes.masks is None else boxes.masks.to(image.device)
            samples.append(
                BoxedSample(image, listed, pixel_mask, corners, labels, masks, boxes.frame)
            )
        return samples

    def read(self, output: Any, model: nn.Module, sample: Sample) -> Prediction:
        plain = frame_of({}, sample.size, sample.pixel_mask)
        found = read_detections(output, model, getattr(sample, "frame", plain))
        if found.num_classes is None and self.forward is None and self.output is None:
            return replace(found, num_classes=torchvision_classes(model))
        return found

    def labelled(self, sample: Sample, num_classes: int | None) -> dict[int, int]:
        assert isinstance(sample, BoxedSample)
        return dict(enumerate(sample.labels.tolist()))

    def match(self, prediction: Prediction, sample: Sample, probabilities: bool) -> list[Match]:
        assert isinstance(prediction, Detections) and isinstance(sample, BoxedSample)
        pairs, labels = (
            dict(sorted(self._pairs(prediction, sample).items())),
            sample.labels.tolist(),
        )
        targets = [_target(sample, slot, labels[slot]) for slot in pairs]
        return _matches(prediction, list(pairs.values()), targets)

    def targets(self, sample: Sample, num_classes: int | None) -> dict[int, Target]:
        assert isinstance(sample, BoxedSample)
        return {slot: _target(sample, slot, k) for slot, k in enumerate(sample.labels.tolist())}

    def find(self, prediction: Prediction, target: Target, probabilities: bool) -> Match | None:
        assert isinstance(prediction, Detections)
        scores = self._answers(prediction, [target])[:, 0]
        if not (scores > 0).any():
            return None
        return _matches(prediction, [int(scores.argmax())], [target])[0]

    def scores_at(
        self, prediction: Prediction, targets: Sequence[Target], probabilities: bool
    ) -> Tensor:
        assert isinstance(prediction, Detections)
        return pad(self._answers(prediction, targets), (0, 0, 0, 1)).amax(0)

    def recognises(
        self, prediction: Prediction, targets: Sequence[Target], probabilities: bool
    ) -> Tensor:
        return self.scores_at(prediction, targets, probabilities) >= max(self.min_score, _CONFIDENT)

    def _answers(self, prediction: Detections, targets: Sequence[Target]) -> Tensor:
        """boxes × targets: the box's score if it has the target's class and place, or else 0."""
        corners = torch.stack([each.corners for each in targets if each.corners is not None])
        same_class = torch.stack([prediction.labels == each.label for each in targets], 1)
        same_place = box_iou(prediction.corners.float(), corners) >= self.min_iou
        return prediction.scores[:, None] * (same_class & same_place)

    def boxes(self, prediction: Prediction, label: int | None) -> Detections:
        assert isinstance(prediction, Detections)
        kept = self._kept(prediction, label)
        scores, labels, corners = prediction.scores, prediction.labels, prediction.corners
        return Detections(
            scores[kept], prediction.num_classes, labels[kept], corners[kept].to(scores)
        )

    def claims(self, prediction: Prediction, label: int | None, probabilities: bool) -> Tensor:
        assert isinstance(prediction, Detections)
        return torch.zeros_like(prediction.scores).index_fill(0, self._kept(prediction, label), 1)

    def support(
        self, original: Prediction, label: int | None, probabilities: bool
    ) -> Callable[[Prediction], Tensor]:
        """The mean, over the original boxes, of overlap plus score; 0 for one that is lost."""
        before = self.boxes(original, label)

        def kept(changed: Prediction) -> Tensor:
            after = self.boxes(changed, label)
            if not len(after.scores):
                return before.scores.new_zeros(())
            same_class = before.labels[:, None] == after.labels
            overlap, partner = (box_iou(before.corners, after.corners) * same_class).max(1)
            found = (overlap + after.scores[partner]).where(overlap >= self.min_iou, 0)
            return found.sum() / max(1, len(overlap))

        return kept

    def map_labels(self, targets: Collection[Target]) -> list[int | None]:
        return [None]

    def _kept(self, prediction: Detections, label: int | None) -> Tensor:
        scores, labels = prediction.scores, prediction.labels
        wanted = (scores >= self.min_score) & (scores > 0)
        kept = (wanted if label is None else wanted & (labels == label)).nonzero()[:, 0]
        if prediction.is_grid:
            kept = kept[batched_nms(prediction.corners[kept], scores[kept], labels[kept], 0.5)]
        return kept

    def start_at(self, scores: Tensor, match: Match) -> Tensor:
        return detection_start(scores, match.index)

    def _pairs(self, prediction: Detections, sample: BoxedSample) -> dict[int, int]:
        """Labelled box → predicted box. As in COCO, the most confident prediction chooses first."""
        scores = prediction.scores
        overlap = box_iou(prediction.corners.float(), sample.corners)
        eligible = (
            (overlap >= self.min_iou)
            & (prediction.labels[:, None] == sample.labels)
            & ((scores >= self.min_score) & (scores > 0))[:, None]
        )
        candidates = eligible.any(1).nonzero()[:, 0]
        candidates = candidates[scores[candidates].argsort(descending=True, stable=True)]
        overlaps = overlap.where(eligible, 0)[candidates].tolist()
        pairs: dict[int, int] = {}
        for index, row in zip(candidates.tolist(), overlaps, strict=True):
            free = [slot for slot, value in enumerate(row) if value and slot not in pairs]
            if free:
                pairs[max(free, key=row.__getitem__)] = index
        return pairs


def _target(sample: BoxedSample, slot: int, label: int) -> Target:
    valid = sample.pixel_mask
    if valid is None:
        valid = torch.ones(sample.size, dtype=torch.bool, device=sample.image.device)
    region = box_region(sample.corners[slot], sample.size)
    if sample.masks is not None:
        region = torch.where(sample.masks[slot].any(), sample.masks[slot], region)
    return Target(slot, label, region & valid, valid, sample.corners[slot])


def _matches(prediction: Detections, indices: list[int], targets: list[Target]) -> list[Match]:
    scores, boxes = prediction.scores[indices].tolist(), prediction.corners[indices].tolist()
    starts = [detection_start(prediction.scores, index) for index in indices]
    return [
        Match(target.slot, target.label, score, index, start, target.region, target.valid, (*box,))
        for target, score, index, start, box in zip(
            targets, scores, indices, starts, boxes, strict=True
        )
    ]


def detection_start(scores: Tensor, index: int) -> Tensor:
    """Equation 7: relevance starts as the box's own class score."""
    return scores[index].clone()
