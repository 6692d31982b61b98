"""Semantic segmentation: one object for each image and class."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from ..errors import SetupError
from .base import Match, Prediction, Sample, Target, Task
from .batches import describe, unpack_images
from .masks import Regions, channels_first, not_empty, read_mask

_AGREEMENT = 0.4


@dataclass(frozen=True)
class MaskedSample(Sample):
    mask: Tensor
    roi: Tensor | None
    has_ones: bool


class Segmentation(Task):
    """An object is a class that is both labelled and predicted in an image.

    Args:
        ignore_index: mask values that are neither object nor background. By default it is the
            one value, if any, that is no class of the model.
        multilabel: whether each output channel is a yes or no of its own. Needed only where the
            masks have one channel a class, and pixels with no class or several.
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
        self._seen_ones = False

    def samples(self, images: Any, targets: Any) -> list[Sample]:
        unpacked = unpack_images(images)
        if (
            not isinstance(targets, Tensor | list | tuple)
            or len(targets) != len(unpacked)
            or not all(isinstance(mask, Tensor) for mask in targets)
        ):
            raise SetupError(
                f"Expected one mask for each of the {len(unpacked)} images, but the targets are "
                f"{describe(targets)}. Pick the masks with task=cw.Segmentation(batch=...)."
            )
        # Once a 1 was seen, a binary mask's other values are known not to mark the object.
        has_ones = self._seen_ones = self._seen_ones or any((mask == 1).any() for mask in targets)
        samples: list[Sample] = []
        for position, (image, listed, pixel_mask) in enumerate(unpacked):
            size = image.shape[-2], image.shape[-1]
            mask = channels_first(targets[position].as_subclass(Tensor), size).to(image.device)
            roi = self._roi_of(position, len(unpacked), image)
            samples.append(MaskedSample(image, listed, pixel_mask, mask, roi, has_ones))
        return samples

    def read(self, output: Any, model: nn.Module, sample: Sample) -> Prediction:
        logits = _find_logits(output)
        if logits.shape[2:] != sample.size:
            _check_stride(logits, sample.size)
            logits = interpolate(logits, sample.size, mode="bilinear", align_corners=False)
        return Prediction(logits[0], logits.shape[1])

    def labelled(self, sample: Sample, num_classes: int | None) -> dict[int, int]:
        return {label: label for label in self._regions(sample, num_classes).by_label}

    def match(self, prediction: Prediction, sample: Sample, probabilities: bool) -> list[Match]:
        assert isinstance(sample, MaskedSample)
        targets = list(self.targets(sample, prediction.num_classes).values())
        if not targets or not prediction.is_finite:
            return []
        starts, means = [], []
        for target in targets:
            confidence = _confidence(prediction, target, probabilities)
            predicted = _predicted(prediction, target, probabilities)
            weights = confidence if self.weights == "confidence" else 1.0
            starts.append(segmentation_start(predicted & target.valid, weights, sample.roi))
            means.append(confidence.where(starts[-1] > 0, torch.nan).nanmean())
        return [
            _match(prediction, target, score, start)
            for target, score, start in zip(
                targets, torch.stack(means).tolist(), starts, strict=True
            )
            if not math.isnan(score)
        ]

    def targets(self, sample: Sample, num_classes: int | None) -> dict[int, Target]:
        regions = self._regions(sample, num_classes)
        return {
            label: Target(label, label, region, regions.valid, None, regions.independent)
            for label, region in regions.by_label.items()
        }

    def find(self, prediction: Prediction, target: Target, probabilities: bool) -> Match | None:
        [score] = self.scores_at(prediction, [target], probabilities).tolist()
        return _match(prediction, target, score, target.region.to(prediction.scores))

    def scores_at(
        self, prediction: Prediction, targets: Sequence[Target], probabilities: bool
    ) -> Tensor:
        means = []
        for target in targets:
            confidence = _confidence(prediction, target, probabilities)
            means.append((confidence * target.region).sum() / target.region.count_nonzero())
        return torch.stack(means)

    def recognises(
        self, prediction: Prediction, targets: Sequence[Target], probabilities: bool
    ) -> Tensor:
        counts = []
        for target in targets:
            predicted = _predicted(prediction, target, probabilities)
            masks = (predicted, target.region, predicted ^ target.region, target.valid)
            counts.append(torch.stack([(mask & target.valid).count_nonzero() for mask in masks]))
        table = torch.stack(counts).T
        said, true, wrong = table[:3] / table[3].clamp(min=1)
        # Cohen's kappa: the Dice score for a small object, and 0 for a model that says one thing.
        agrees = 1 - wrong / (said + true - 2 * said * true) >= _AGREEMENT
        return torch.where((true == 0) | (true == 1), true * said >= 0.5, agrees)

    def claims(self, prediction: Prediction, label: int | None, probabilities: bool) -> Tensor:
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
        said = self.claims(original, label, probabilities).nonzero(as_tuple=True)
        return lambda changed: changed.scores[said].sum() / max(1, len(said[0]))

    def map_labels(self, targets: Collection[Target]) -> list[int | None]:
        return [target.label for target in targets]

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

    def _regions(self, sample: Sample, num_classes: int | None) -> Regions:
        assert isinstance(sample, MaskedSample) and num_classes is not None
        regions = read_mask(
            sample.mask, num_classes, self.ignore_index, self.multilabel, sample.has_ones
        )
        if sample.pixel_mask is None:
            return regions
        inside = {label: mask & sample.pixel_mask for label, mask in regions.by_label.items()}
        return Regions(not_empty(inside), regions.valid & sample.pixel_mask, regions.independent)

    def _roi_of(self, position: int, count: int, image: Tensor) -> Tensor | None:
        if self.roi is None:
            return None
        size = tuple(image.shape[1:])
        if self.roi.shape not in (size, (count, *size), (count, 1, *size)):
            raise SetupError(
                f"roi is {describe(self.roi)}, but the images need {size} or {(count, *size)}."
            )
        return (self.roi if self.roi.ndim == 2 else self.roi[position]).view(size).to(image.device)


def _channel(prediction: Prediction, target: Target) -> int:
    return target.label if len(prediction.scores) > 1 else 0


def _confidence(prediction: Prediction, target: Target, probabilities: bool) -> Tensor:
    """The probability of the target's class at each pixel."""
    own = prediction.scores[_channel(prediction, target)]
    if probabilities:
        return own
    return own.sigmoid() if target.independent else (own - prediction.log_total).exp()


def _predicted(prediction: Prediction, target: Target, probabilities: bool) -> Tensor:
    channel = _channel(prediction, target)
    if target.independent:
        return prediction.scores[channel] > (0.5 if probabilities else 0.0)
    return prediction.winners == channel


def _match(prediction: Prediction, target: Target, score: float, start: Tensor) -> Match:
    channel = _channel(prediction, target)
    return Match(target.slot, target.label, score, channel, start, target.region, target.valid)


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
