"""Semantic segmentation: one object for each image and class."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from ..errors import SetupError
from ..isolation import full_precision
from .base import Match, Prediction, Task
from .batch import Annotation, Batch
from .forms import describe, read_images
from .masks import read_mask
from .rle import Size, decode_masks

_AGREEMENT = 0.4


class Segmentation(Task):
    """An object is a class that is both labelled and predicted in an image.

    Args:
        ignore_index: mask values that are neither object nor background. By default it is the
            one value, if any, that is no class of the model.
        multilabel: whether each output channel is a yes or no of its own. Needed only where the
            masks have one channel a class, and pixels with no class or several.
        probabilities: whether the output holds probabilities and not logits. By default it is told
            from the operations that make it.
        weights: the ``w_j`` of equation 4. ``"uniform"`` starts with 1 on each predicted pixel,
            ``"confidence"`` with the predicted probability.
        roi: explain only the predictions in this region: height × width, or one such map for each
            image of the batch. Fractions weight the pixels.
        batch: ``batch → (images, masks)``, for an unusual batch.
        forward: ``(model, images) → output``, for a model that needs more than ``model(images)``.
        output: ``output → logits`` (N × classes × height × width), for an unusual output.
    """

    def __init__(
        self,
        *,
        ignore_index: int | Sequence[int] | None = None,
        multilabel: bool | None = None,
        probabilities: bool | None = None,
        weights: Literal["uniform", "confidence"] = "uniform",
        roi: Tensor | None = None,
        batch: Callable[[Any], tuple[Any, Any]] | None = None,
        forward: Callable[[nn.Module, Any], Any] | None = None,
        output: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(batch, forward, output)
        if weights not in ("uniform", "confidence"):
            raise SetupError(f"weights must be 'uniform' or 'confidence', not {weights!r}.")
        if roi is not None and not (roi.isfinite() & (roi >= 0)).all():
            raise SetupError("roi must be a mask, or finite weights of 0 or more.")
        self.ignore_index = (
            None if ignore_index is None else torch.as_tensor(ignore_index).flatten().tolist()
        )
        self.multilabel, self.weights, self.roi = multilabel, weights, roi
        self.probabilities, self._seen_ones = probabilities, False

    def parse(self, images: Any, targets: Any) -> Batch:
        batch = read_images(images)
        if (
            not isinstance(targets, Tensor | list | tuple)
            or len(targets) != len(batch)
            or not all(isinstance(mask, Tensor) for mask in targets)
        ):
            raise SetupError(
                f"Expected one mask for each of the {len(batch)} images, but the targets are "
                f"{describe(targets)}. Pick the masks with task=cw.Segmentation(batch=...)."
            )
        # Once a 1 was seen, a binary mask's other values are known not to mark the object.
        self._seen_ones = self._seen_ones or any((mask == 1).any() for mask in targets)
        blanks = [
            replace(blank, roi=self._roi_of(position, len(batch), blank.size))
            for position, blank in enumerate(batch.annotations)
        ]
        return replace(batch, annotations=blanks, targets=list(targets))

    def read_target(self, target: Any, blank: Annotation, num_classes: int | None) -> Annotation:
        assert num_classes is not None
        return read_mask(
            target, blank, num_classes, self.ignore_index, self.multilabel, self._seen_ones
        )

    def decode(self, output: Any, model: nn.Module, annotation: Annotation) -> Prediction:
        logits = _find_logits(output)
        if logits.shape[2:] != annotation.size:
            _check_stride(logits, annotation.size)
            logits = interpolate(logits, annotation.size, mode="bilinear", align_corners=False)
        return Prediction(logits[0], logits.shape[1])

    def match(
        self, prediction: Prediction, annotation: Annotation, probabilities: bool
    ) -> list[Match]:
        if not annotation.labels or not prediction.is_finite:
            return []
        device = prediction.scores.device
        valid, starts, means = annotation.valid.to_tensor(device), [], []
        roi = None if annotation.roi is None else annotation.roi.to(device)
        for label in annotation.labels:
            confidence = _confidence(prediction, label, annotation.multilabel, probabilities)
            predicted = _predicted(prediction, label, annotation.multilabel, probabilities)
            weights = confidence if self.weights == "confidence" else 1.0
            starts.append(segmentation_start(predicted & valid, weights, roi))
            means.append(confidence.where(starts[-1] > 0, torch.nan).nanmean())
        return [
            _match(prediction, annotation, slot, score, starts[slot])
            for slot, score in enumerate(torch.stack(means).tolist())
            if not math.isnan(score)
        ]

    def find(
        self, prediction: Prediction, annotation: Annotation, slot: int, probabilities: bool
    ) -> Match | None:
        [score] = self.score(prediction, annotation, [slot], probabilities).tolist()
        start = annotation.region(slot).to_tensor(prediction.scores.device)
        return _match(prediction, annotation, slot, score, start.to(prediction.scores))

    def score(
        self,
        prediction: Prediction,
        annotation: Annotation,
        slots: Sequence[int],
        probabilities: bool,
    ) -> Tensor:
        """The mean probability over the object's pixels."""
        # With many classes the softmax is costly, so it is taken only around these objects.
        regions = [annotation.region(slot) for slot in slots]
        lefts, tops, rights, bottoms = zip(*(region.bbox for region in regions), strict=True)
        left, top, right, bottom = min(lefts), min(tops), max(rights), max(bottoms)
        window = replace(prediction, scores=prediction.scores[:, top:bottom, left:right])
        moved = [region.shift(-top, -left, (bottom - top, right - left)) for region in regions]
        means = []
        for slot, region, mask in zip(
            slots, regions, decode_masks(moved, window.scores.device), strict=True
        ):
            label = annotation.labels[slot]
            confidence = _confidence(window, label, annotation.multilabel, probabilities)
            means.append(confidence.where(mask, 0).sum() / region.area)
        return torch.stack(means).float()

    def is_detected(
        self,
        prediction: Prediction,
        annotation: Annotation,
        slots: Sequence[int],
        probabilities: bool,
    ) -> Tensor:
        masks = [annotation.valid, *map(annotation.region, slots)]
        valid, *regions = decode_masks(masks, prediction.scores.device)
        counts = []
        for slot, region in zip(slots, regions, strict=True):
            label = annotation.labels[slot]
            predicted = _predicted(prediction, label, annotation.multilabel, probabilities) & valid
            counts.append(
                torch.stack([predicted, region, predicted ^ region]).count_nonzero((1, 2))
            )
        said, true, wrong = torch.stack(counts).T / max(1, annotation.valid.area)
        # Cohen's kappa: the Dice score for a small object, and 0 for a model that says one thing.
        agrees = 1 - wrong / (said + true - 2 * said * true) >= _AGREEMENT
        return torch.where((true == 0) | (true == 1), true * said >= 0.5, agrees)

    def shows_class(
        self, prediction: Prediction, annotation: Annotation, probabilities: bool
    ) -> Tensor:
        return self.score(prediction, annotation, [0], probabilities)[0] > 0.5

    def predicted_label(
        self, prediction: Prediction, annotation: Annotation, slot: int, probabilities: bool
    ) -> int | None:
        own = prediction.scores[:, annotation.region(slot).to_tensor(prediction.scores.device)]
        if not annotation.multilabel:
            return int(own.argmax(0).bincount(minlength=1).argmax())
        said = (own > (0.5 if probabilities else 0.0)).float().mean(1)
        if not said.max() > 0.5:
            return None
        label = annotation.labels[slot]
        return label if said[_channel(prediction, label)] > 0.5 else int(said.argmax())

    def predicted_mask(
        self, prediction: Prediction, label: int | None, probabilities: bool
    ) -> Tensor:
        scores = prediction.scores
        channels = torch.arange(len(scores), device=scores.device)[:, None, None]
        if len(scores) == 1 or self.multilabel:
            said = scores > (0.5 if probabilities else 0.0)
        else:
            said = prediction.winners == channels
        return (said if label is None or len(scores) == 1 else said & (channels == label)).to(
            scores
        )

    def support(
        self, original: Prediction, label: int | None, probabilities: bool
    ) -> Callable[[Prediction], Tensor]:
        """The mean logit over the pixels that were predicted."""
        said = self.predicted_mask(original, label, probabilities).nonzero(as_tuple=True)
        return lambda changed: changed.scores[said].sum() / max(1, len(said[0]))

    def names(self, given: dict[int, str], num_classes: int | None) -> dict[int, str]:
        if num_classes == 1 and len(given) in (1, 2):
            return {1: given[max(given)]}
        assert num_classes is not None
        # A name for the ignored value, which often follows the last class, does no harm.
        unmatched = given.keys() ^ range(num_classes)
        if unmatched - set(self.ignore_index or ()) - {num_classes}:
            raise SetupError(
                f"class_names has {len(given)} names, but the model has {num_classes} outputs. "
                "Give one name an output, in order, the background included."
            )
        return given

    def _roi_of(self, position: int, count: int, size: Size) -> Tensor | None:
        if self.roi is None:
            return None
        if self.roi.shape not in (size, (count, *size), (count, 1, *size)):
            raise SetupError(
                f"roi is {describe(self.roi)}, but the images need {size} or {(count, *size)}."
            )
        own = self.roi if self.roi.ndim == 2 else self.roi[position]
        return own.detach().reshape(size).to("cpu", copy=True)


def _channel(prediction: Prediction, label: int) -> int:
    return label if len(prediction.scores) > 1 else 0


def _confidence(
    prediction: Prediction, label: int, multilabel: bool, probabilities: bool
) -> Tensor:
    """The probability of the class at each pixel, in at least float32."""
    own = full_precision(prediction.scores[_channel(prediction, label)])
    if probabilities:
        # The masks of several queries can add up to more.
        return own.clamp(0, 1)
    return own.sigmoid() if multilabel else (own - prediction.log_total).exp()


def _predicted(prediction: Prediction, label: int, multilabel: bool, probabilities: bool) -> Tensor:
    channel = _channel(prediction, label)
    if multilabel:
        return prediction.scores[channel] > (0.5 if probabilities else 0.0)
    return prediction.winners == channel


def _match(
    prediction: Prediction, annotation: Annotation, slot: int, score: float, start: Tensor
) -> Match:
    label = annotation.labels[slot]
    channel = _channel(prediction, label)
    return Match(slot, label, score, channel, start, annotation.region(slot), annotation.valid)


def segmentation_start(predicted: Tensor, weights: Tensor | float, roi: Tensor | None) -> Tensor:
    """Equations 4 to 6: ``w_j`` on the pixels where the class is predicted, and 0 elsewhere."""
    start = predicted * weights
    return start if roi is None else start * roi


def _find_logits(output: Any) -> Tensor:
    if isinstance(output, Mapping):
        named = [output[key] for key in ("out", "logits") if key in output]
        candidates = named or list(output.values())
    else:
        candidates = list(output) if isinstance(output, list | tuple) else [output]
    maps = [item for item in candidates if isinstance(item, Tensor) and item.ndim in (3, 4)]
    if len(maps) != 1 or len(maps[0]) != 1 or not maps[0].is_floating_point():
        raise SetupError(
            f"Cannot tell the class scores in the model's output {describe(output)} for one image. "
            "Pick the logits (N, classes, H, W) with task=cw.Segmentation(output=lambda output: "
            "...), or name the network that returns them with model=."
        )
    return maps[0] if maps[0].ndim == 4 else maps[0][:, None]


def _check_stride(logits: Tensor, size: tuple[int, int]) -> None:
    """Smaller logits are stretched over the image, which is right only if they cover all of it."""
    (rows, columns), (height, width) = logits.shape[2:], size
    strides = range(2, max(size) + 1)
    if not any(abs(rows - height / s) < 1 and abs(columns - width / s) < 1 for s in strides):
        raise SetupError(
            f"The model's output is {rows}×{columns} for an image of {height}×{width}, which is no "
            "whole stride, so it may be cropped or padded. Bring it to the image's size in "
            "task=cw.Segmentation(output=...)."
        )
