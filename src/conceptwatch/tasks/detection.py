"""Object detection: one object for each labelled box that the model finds."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torchvision.ops import batched_nms, box_iou

from ..batching import on_device
from ..errors import SetupError
from ..functional.regions import box_region
from .base import Match, Task
from .batch import Annotation, Batch
from .box_writing import write_boxes
from .boxes import BoxFormat, frame_of, per_image, read_boxes
from .detections import Detections, from_dicts, on_host, read_detections
from .forms import read_images, targets_on_host
from .libraries import ask_libraries
from .prediction import Prediction
from .rle import Size
from .writing import Changes

CONFIDENT = 0.25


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

    def parse(self, images: Any, targets: Any) -> Batch:
        batch = read_images(images)
        own = per_image(targets_on_host(targets), len(batch))
        blanks = [
            replace(blank, frame=frame_of(target, blank.frame))
            for blank, target in zip(batch.annotations, own, strict=True)
        ]
        return replace(batch, annotations=blanks, targets=own)

    def read_target(self, target: Any, blank: Annotation, num_classes: int | None) -> Annotation:
        return read_boxes(target, blank, self.box_format)

    def decode(
        self, output: Any, model: nn.Module, annotations: Sequence[Annotation]
    ) -> list[Prediction]:
        frames, found = [each.frame for each in annotations], None
        # What the user's own functions return is taken as it is, if it has the plain form.
        if self.forward is not None or self.output is not None:
            found = from_dicts(output, len(frames))
        found = found or ask_libraries(lambda library: library.detections(output, model, frames))
        return [*(found or read_detections(output, len(frames)))]

    def match(
        self,
        predictions: Sequence[Prediction],
        annotations: Sequence[Annotation],
        probabilities: bool,
    ) -> list[Match]:
        return [
            _match(predictions[image], boxes, annotations[image], image, slot, index)
            for image, boxes in enumerate(on_host(predictions))
            for slot, index in self._pairs(boxes, annotations[image]).items()
        ]

    def find(
        self,
        predictions: Sequence[Prediction],
        annotations: Sequence[Annotation],
        slots: Sequence[int],
        probabilities: bool,
    ) -> list[Match]:
        found = []
        for image, boxes in enumerate(on_host(predictions)):
            own, slot = annotations[image], slots[image]
            scores = self._answers(boxes, own, [slot])[:, 0]
            if (scores > 0).any():
                best = int(scores.argmax())
                found.append(_match(predictions[image], boxes, own, image, slot, best))
        return found

    def score(
        self,
        prediction: Prediction,
        annotation: Annotation,
        slots: Sequence[int],
        probabilities: bool,
    ) -> Tensor:
        assert isinstance(prediction, Detections)
        return pad(self._answers(prediction, annotation, slots), (0, 0, 0, 1)).amax(0).float()

    def is_detected(
        self,
        prediction: Prediction,
        annotation: Annotation,
        slots: Sequence[int],
        probabilities: bool,
    ) -> Tensor:
        scores = self.score(prediction, annotation, slots, probabilities)
        return scores >= max(self.min_score, CONFIDENT)

    def shows_class(
        self, prediction: Prediction, annotation: Annotation, probabilities: bool
    ) -> Tensor:
        assert isinstance(prediction, Detections)
        is_own = prediction.labels == annotation.labels[0]
        return (is_own & (prediction.scores >= self.min_score)).any()

    def predicted_label(
        self, prediction: Prediction, annotation: Annotation, slot: int, probabilities: bool
    ) -> Tensor:
        assert isinstance(prediction, Detections)
        box = on_device(annotation.boxes[slot : slot + 1], prediction.corners.device)
        is_there = box_iou(prediction.corners.float(), box)[:, 0] >= self.min_iou
        scores = pad(prediction.scores * is_there, (0, 1), value=CONFIDENT)
        return pad(prediction.labels, (0, 1), value=-1).take(scores.argmax())

    def final_boxes(self, predictions: Sequence[Prediction], label: int | None) -> list[Detections]:
        """On the host: the boxes of ``label``, or of all classes, after the threshold and NMS."""
        return [boxes.take(self._kept(boxes, label)) for boxes in on_host(predictions)]

    def predicted_mask(
        self, prediction: Prediction, label: int | None, probabilities: bool
    ) -> Tensor:
        kept = on_device(self._kept(on_host([prediction])[0], label), prediction.scores.device)
        return torch.zeros_like(prediction.scores).index_fill(0, kept, 1)

    def foreground(
        self, predictions: Sequence[Prediction], size: Size, probabilities: bool
    ) -> Tensor:
        confident = (e.corners[e.scores >= CONFIDENT] for e in self.final_boxes(predictions, None))
        regions = torch.stack([box_region(corners, size) for corners in confident])
        return on_device(regions, predictions[0].scores.device)

    def support(
        self, original: Prediction, label: int | None, probabilities: bool
    ) -> Callable[[Sequence[Prediction]], Tensor]:
        """The mean, over the original boxes, of overlap plus score; 0 for one that is lost."""
        [before] = self.final_boxes([original], label)

        def kept(after: Detections) -> Tensor:
            if not len(after.scores):
                return before.scores.new_zeros(())
            same_class = before.labels[:, None] == after.labels
            overlap, partner = (box_iou(before.corners, after.corners) * same_class).max(1)
            found = (overlap + after.scores[partner]).where(overlap >= self.min_iou, 0)
            return found.sum() / max(1, len(overlap))

        def scores(changed: Sequence[Prediction]) -> Tensor:
            values = torch.stack(list(map(kept, self.final_boxes(changed, label))))
            return on_device(values, original.scores.device)

        return scores

    def finds(
        self,
        prediction: Prediction,
        labels: Sequence[int],
        areas: Sequence[float],
        probabilities: bool,
    ) -> Tensor:
        assert isinstance(prediction, Detections)
        is_own = prediction.labels == on_device(labels, prediction.scores.device)[:, None]
        return (is_own & (prediction.scores >= max(self.min_score, CONFIDENT))).any(1)

    def write(
        self, changes: Changes, targets: Any, treated: Mapping[int, Annotation], count: int
    ) -> None:
        write_boxes(changes, targets, treated, count, self.box_format)

    def start_at(self, scores: Tensor, match: Match) -> Tensor:
        return detection_start(scores, match.index)

    def _answers(
        self, prediction: Detections, annotation: Annotation, slots: Sequence[int]
    ) -> Tensor:
        """boxes × objects: the box's score if it has the object's class and place, or else 0."""
        overlap = _overlaps(prediction.corners, prediction.labels, annotation, slots)
        return prediction.scores[:, None] * (overlap >= self.min_iou)

    def _kept(self, prediction: Detections, label: int | None) -> Tensor:
        scores, labels = prediction.scores, prediction.labels
        wanted = (scores >= self.min_score) & (scores > 0)
        kept = (wanted if label is None else wanted & (labels == label)).nonzero()[:, 0]
        if prediction.is_grid:
            kept = kept[batched_nms(prediction.corners[kept], scores[kept], labels[kept], 0.5)]
        return kept

    def _pairs(self, prediction: Detections, annotation: Annotation) -> dict[int, int]:
        """Slot → predicted box. As in COCO, the most confident prediction chooses first."""
        scores, slots = prediction.scores, range(len(annotation.labels))
        likely = ((scores >= self.min_score) & (scores > 0)).nonzero()[:, 0]
        likely = likely[scores[likely].argsort(descending=True, stable=True)]
        overlap = _overlaps(
            prediction.corners[likely], prediction.labels[likely], annotation, slots
        )
        overlap = overlap.where(overlap >= self.min_iou, 0)
        has_partner = overlap.any(1)
        rows = overlap[has_partner].numpy()
        pairs: dict[int, int] = {}
        for index, row in zip(likely[has_partner].tolist(), rows, strict=True):
            if row.any():
                slot = int(row.argmax())
                pairs[slot], rows[:, slot] = index, 0
        return dict(sorted(pairs.items()))


def _overlaps(
    corners: Tensor, labels: Tensor, annotation: Annotation, slots: Sequence[int]
) -> Tensor:
    """boxes × objects: the IoU of each predicted box with the labelled ones of its class."""
    own_corners = torch.from_numpy(annotation.boxes[list(slots)])
    own_labels = torch.tensor([annotation.labels[slot] for slot in slots], dtype=torch.long)
    overlap = box_iou(corners.float(), own_corners.to(corners.device, non_blocking=True))
    return overlap * (labels[:, None] == own_labels.to(labels.device, non_blocking=True))


def _match(
    prediction: Prediction,
    boxes: Detections,
    annotation: Annotation,
    image: int,
    slot: int,
    index: int,
) -> Match:
    """``boxes`` is the prediction's copy on the host."""
    label, score = annotation.labels[slot], float(boxes.scores[index])
    start, box = detection_start(prediction.scores, index), (*boxes.corners[index].tolist(),)
    region = annotation.region(slot)
    return Match(image, slot, label, score, index, start, region, annotation.valid, box)


def detection_start(scores: Tensor, index: int) -> Tensor:
    """Equation 7: relevance starts as the box's own class score."""
    return scores[index].clone()
