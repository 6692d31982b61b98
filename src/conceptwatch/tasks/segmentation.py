"""Semantic segmentation: one object for each image and class."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from ..batching import on_device, to_host
from ..errors import SetupError
from ..isolation import full_precision
from ..tracing.recorder import recorded_depths
from .base import Match, Task
from .batch import Annotation, Batch
from .forms import describe, has_planes, read_images, targets_on_host
from .logits import SeveralHeads, cannot_tell, check_stride, score_maps
from .masks import read_mask, read_planes, written_mask
from .prediction import Prediction
from .rle import Size, decode_masks
from .writing import Changes

_AGREEMENT = 0.4
# A prediction counts as an object from this share of a usual one's area on.
_SMALLEST_FIND = 0.25
# So many of an object's pixels say which class the model sees there.
_VOTERS = 1024
_LEAST_PROBABILITY = 1e-6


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
        self._main_heads: dict[tuple[str, int], int] = {}

    def parse(self, images: Any, targets: Any) -> Batch:
        batch = read_images(images)
        if (
            not isinstance(targets, Tensor | list | tuple)
            or len(targets) != len(batch)
            or not all(isinstance(mask, Tensor) or has_planes(mask) for mask in targets)
        ):
            raise SetupError(
                f"Expected one mask for each of the {len(batch)} images, but the targets are "
                f"{describe(targets)}. Pick the masks with task=cw.Segmentation(batch=...)."
            )
        targets = targets_on_host(list(targets))
        # Once a 1 was seen, a binary mask's other values are known not to mark the object.
        self._seen_ones = self._seen_ones or any(
            has_planes(mask) or (mask == 1).any() for mask in targets
        )
        blanks = [
            replace(blank, roi=self._roi_of(position, len(batch), blank.size))
            for position, blank in enumerate(batch.annotations)
        ]
        return replace(batch, annotations=blanks, targets=targets)

    def read_target(self, target: Any, blank: Annotation, num_classes: int | None) -> Annotation:
        assert num_classes is not None
        ignore = self.ignore_index
        if has_planes(target):
            target, ignore = read_planes(target, blank.size), [-1, *(ignore or ())]
        return read_mask(target, blank, num_classes, ignore, self.multilabel, self._seen_ones)

    def decode(
        self, output: Any, model: nn.Module, annotations: Sequence[Annotation]
    ) -> list[Prediction]:
        heads, size = score_maps(output, len(annotations)), annotations[0].size
        logits = heads[0] if len(heads) == 1 else heads[self._main_head(heads, model, output)]
        if logits.shape[2:] != size:
            check_stride(logits, size)
            logits = interpolate(logits, size, mode="bilinear", align_corners=False)
        return [Prediction(scores, logits.shape[1]) for scores in logits]

    def match(
        self,
        predictions: Sequence[Prediction],
        annotations: Sequence[Annotation],
        probabilities: bool,
    ) -> list[Match]:
        valid = decode_masks([each.valid for each in annotations], predictions[0].scores.device)
        starts, means = [], []
        for prediction, own, is_valid in zip(predictions, annotations, valid, strict=True):
            labels, rest = own.labels, (own.multilabel, probabilities)
            confidence = _confidence(prediction, labels, *rest)
            weights = confidence if self.weights == "confidence" else 1.0
            roi = None if own.roi is None else on_device(own.roi, valid.device)
            predicted = _predicted(prediction, labels, *rest) & is_valid
            starts.append(segmentation_start(predicted, weights, roi))
            means.append(confidence.where(starts[-1] > 0, torch.nan).nanmean((1, 2)))
        return [
            _match(predictions, annotations, image, slot, score, starts[image][slot])
            for image, own in enumerate(to_host(means))
            for slot, score in enumerate(own.tolist())
            if not math.isnan(score)
        ]

    def find(
        self,
        predictions: Sequence[Prediction],
        annotations: Sequence[Annotation],
        slots: Sequence[int],
        probabilities: bool,
    ) -> list[Match]:
        like, given = predictions[0].scores, list(zip(predictions, annotations, slots, strict=True))
        scores = torch.cat([self.score(p, a, [slot], probabilities) for p, a, slot in given])
        starts = decode_masks([a.region(slot) for _, a, slot in given], like.device).to(like)
        return [
            _match(predictions, annotations, image, slots[image], score, starts[image])
            for image, score in enumerate(scores.tolist())
        ]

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
        masks, labels = (
            decode_masks(moved, window.scores.device),
            [annotation.labels[n] for n in slots],
        )
        confidence = _confidence(window, labels, annotation.multilabel, probabilities)
        return (confidence.where(masks, 0).sum((1, 2)) / masks.count_nonzero((1, 2))).float()

    def is_detected(
        self,
        prediction: Prediction,
        annotation: Annotation,
        slots: Sequence[int],
        probabilities: bool,
    ) -> Tensor:
        masks = [annotation.valid, *map(annotation.region, slots)]
        valid, regions = decode_masks(masks, prediction.scores.device).split([1, len(slots)])
        labels = [annotation.labels[slot] for slot in slots]
        predicted = _predicted(prediction, labels, annotation.multilabel, probabilities) & valid
        counts = torch.stack([predicted, regions, predicted ^ regions]).count_nonzero((2, 3))
        said, true, wrong = counts / max(1, annotation.valid.area)
        # Cohen's kappa: the Dice score for a small object, and 0 for a model that says one thing.
        agrees = 1 - wrong / (said + true - 2 * said * true) >= _AGREEMENT
        return torch.where((true == 0) | (true == 1), true * said >= 0.5, agrees)

    def shows_class(
        self, prediction: Prediction, annotation: Annotation, probabilities: bool
    ) -> Tensor:
        return self.score(prediction, annotation, [0], probabilities)[0] > 0.5

    def predicted_label(
        self, prediction: Prediction, annotation: Annotation, slot: int, probabilities: bool
    ) -> Tensor:
        pixels = on_device(annotation.region(slot).spread_pixels(_VOTERS), prediction.scores.device)
        own = prediction.scores[:, pixels[0], pixels[1]]
        if not annotation.multilabel:
            return (own == own.amax(0)).sum(1).argmax()
        said = (own > (0.5 if probabilities else 0.0)).float().mean(1)
        label = annotation.labels[slot]
        other = torch.where(said.max() > 0.5, said.argmax(), -1)
        return torch.where(said[_channel(prediction, label)] > 0.5, label, other)

    def predicted_mask(
        self, prediction: Prediction, label: int | None, probabilities: bool
    ) -> Tensor:
        scores = prediction.scores
        channels = torch.arange(len(scores), device=scores.device)[:, None, None]
        if not self._has_softmax(prediction):
            said = scores > (0.5 if probabilities else 0.0)
        else:
            said = prediction.winners == channels
        return (said if label is None or len(scores) == 1 else said & (channels == label)).to(
            scores
        )

    def foreground(
        self, predictions: Sequence[Prediction], size: Size, probabilities: bool
    ) -> Tensor:
        if not self._has_softmax(predictions[0]):
            masks = [self.predicted_mask(each, None, probabilities).any(0) for each in predictions]
            return torch.stack(masks)
        return torch.stack([each.winners for each in predictions]) > 0

    def support(
        self, original: Prediction, label: int | None, probabilities: bool
    ) -> Callable[[Sequence[Prediction]], Tensor]:
        """The mean logit over the pixels that were predicted."""
        said = self.predicted_mask(original, label, probabilities).nonzero(as_tuple=True)

        def mean(changed: Sequence[Prediction]) -> Tensor:
            scores = torch.stack([each.scores[said] for each in changed])
            logits = full_precision(scores).logit(_LEAST_PROBABILITY) if probabilities else scores
            return logits.sum(1) / max(1, len(said[0]))

        return mean

    def gradient_start(
        self, prediction: Prediction, label: int | None, probabilities: bool
    ) -> Tensor:
        """Under a softmax, that of the log odds: a class wins by its lead over the others."""
        mask = self.predicted_mask(prediction, label, probabilities)
        if probabilities or not self._has_softmax(prediction):
            return mask
        rivals = prediction.scores.masked_fill(mask > 0, -torch.inf).softmax(0)
        return mask - mask.sum(0) * rivals

    def _has_softmax(self, prediction: Prediction) -> bool:
        return prediction.num_classes != 1 and not self.multilabel

    def finds(
        self,
        prediction: Prediction,
        labels: Sequence[int],
        areas: Sequence[float],
        probabilities: bool,
    ) -> Tensor:
        multilabel = not self._has_softmax(prediction)
        shares = _predicted(prediction, labels, multilabel, probabilities).float().mean((1, 2))
        return shares >= _SMALLEST_FIND * on_device(areas, shares.device)

    def write(
        self, changes: Changes, targets: Any, treated: Mapping[int, Annotation], count: int
    ) -> None:
        if has_planes(targets[0]):
            for place, own in treated.items():
                regions = [own.region(slot) for slot in range(len(own.labels))] or [own.valid]
                planes = decode_masks(regions, targets[place]["masks"].device)[: len(own.labels)]
                changes.put(targets[place]["masks"], planes)
                changes.put(targets[place]["labels"], torch.tensor(own.labels))
        else:
            masks = {
                n: written_mask(targets[n], own, self.ignore_index) for n, own in treated.items()
            }
            changes.put_entries(targets, masks)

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

    def _main_head(self, heads: Sequence[Tensor], model: nn.Module, output: Any) -> int:
        """Under deep supervision, the one that takes the most layers to compute."""
        key = type(model).__qualname__, len(heads)
        if key not in self._main_heads:
            if (depths := recorded_depths(heads)) is None:
                raise SeveralHeads(cannot_tell(output))
            if depths.count(max(depths)) > 1:
                raise SetupError(cannot_tell(output))
            self._main_heads[key] = depths.index(max(depths))
        return self._main_heads[key]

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


def _channels(prediction: Prediction, labels: Sequence[int]) -> Tensor:
    channels = torch.tensor([_channel(prediction, label) for label in labels], dtype=torch.long)
    return on_device(channels, prediction.scores.device)


def _confidence(
    prediction: Prediction, labels: Sequence[int], multilabel: bool, probabilities: bool
) -> Tensor:
    """classes × height × width: the probability of each, in at least float32."""
    own = full_precision(prediction.scores[_channels(prediction, labels)])
    if probabilities:
        # The masks of several queries can add up to more.
        return own.clamp_(0, 1)
    return own.sigmoid_() if multilabel else own.sub_(prediction.log_total).exp_()


def _predicted(
    prediction: Prediction, labels: Sequence[int], multilabel: bool, probabilities: bool
) -> Tensor:
    channels = _channels(prediction, labels)
    if multilabel:
        return prediction.scores[channels] > (0.5 if probabilities else 0.0)
    return prediction.winners == channels[:, None, None]


def _match(
    predictions: Sequence[Prediction],
    annotations: Sequence[Annotation],
    image: int,
    slot: int,
    score: float,
    start: Tensor,
) -> Match:
    own, label = annotations[image], annotations[image].labels[slot]
    channel = _channel(predictions[image], label)
    return Match(image, slot, label, score, channel, start, own.region(slot), own.valid)


def segmentation_start(predicted: Tensor, weights: Tensor | float, roi: Tensor | None) -> Tensor:
    """Equations 4 to 6: ``w_j`` on the pixels where the class is predicted, and 0 elsewhere."""
    start = predicted * weights
    return start if roi is None else start * roi
