"""What the rest of the package needs to know of a task."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..batching import to_host
from ..errors import SetupError
from ..isolation import full_precision
from .batch import Annotation, Batch
from .forms import describe, split_batch
from .rle import Mask, Size, decode_masks


@dataclass(frozen=True)
class Prediction:
    """The model's answer for one image. Relevance starts at ``scores``.

    ``num_classes`` is None where the output does not tell.
    """

    scores: Tensor
    num_classes: int | None

    #: True where the scores are known to have passed a sigmoid or softmax.
    holds_probabilities: ClassVar[bool] = False

    @cached_property
    def winners(self) -> Tensor:
        """Where the scores' first axis is the classes: the highest at each place."""
        return self.scores.max(0)[1]

    @cached_property
    def log_total(self) -> Tensor:
        """Likewise, the log of the softmax's denominator, in at least float32."""
        return full_precision(self.scores).logsumexp(0)


def are_finite(predictions: Sequence[Prediction]) -> list[bool]:
    # The ends are NaN if any value is, and need no copy of the scores.
    ends = [torch.stack(e.scores.aminmax()) if e.scores.numel() else e.scores for e in predictions]
    return [bool(own.isfinite().all()) for own in to_host(ends)]


@dataclass(frozen=True)
class Match:
    """A labelled object that the model also predicted.

    Relevance starts as ``start`` at ``scores[index]`` of its ``image``, which is a place in a
    batch. ``valid`` is what is not ignored.
    """

    image: int
    slot: int
    label: int
    score: float
    index: int
    start: Tensor
    region: Mask
    valid: Mask
    box: tuple[float, float, float, float] | None = None

    @property
    def background(self) -> Mask:
        return self.valid - self.region


class Task(ABC):
    """Reads a user's batch and a model's output, and scores labelled objects.

    Wherever a method takes ``probabilities``, it says that the scores are no logits.
    """

    has_boxes: ClassVar[bool] = False
    #: What the user said of the model's scores.
    probabilities: bool | None = None

    def __init__(
        self,
        batch: Callable[[Any], tuple[Any, Any]] | None,
        forward: Callable[[nn.Module, Any], Any] | None,
        output: Callable[[Any], Any] | None,
    ) -> None:
        self.batch, self.forward, self.output = batch, forward, output

    def split(self, batch: Any) -> tuple[Any, Any]:
        """A data loader's batch → (images, targets)."""
        if self.batch is None:
            return split_batch(batch)
        pair = self.batch(batch)
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise SetupError(f"batch= must return (images, targets), but gave {describe(pair)}.")
        return pair[0], pair[1]

    def annotate(self, batch: Batch, num_classes: int | None) -> Batch:
        """Read the batch's targets. What a mask's values mean depends on the model's classes."""
        if batch.targets is None:
            return batch
        pairs = zip(batch.targets, batch.annotations, strict=True)
        annotations = [self.read_target(target, blank, num_classes) for target, blank in pairs]
        return replace(batch, annotations=annotations, targets=None)

    def run(self, model: nn.Module, images: Tensor, batch: Batch) -> Any:
        """The model's output for ``images`` (N × C × H × W), which stand for the batch's own."""
        given = list(images) if batch.as_list else images
        try:
            if self.forward is not None:
                return self.forward(model, given)
            if batch.annotations[0].has_pixel_mask and _takes_pixel_mask(model):
                masks = decode_masks([each.inside for each in batch.annotations], images.device)
                return model(given, pixel_mask=masks.long())
            return model(given)
        except (SetupError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            name = type(self).__name__
            raise SetupError(
                f"The model failed on the images {describe(given)}: {error!r}. If your step "
                f"prepares the images or passes more arguments, do the same in task=cw.{name}("
                "forward=lambda model, images: ...), or name the network with model=."
            ) from error

    def predict(self, model: nn.Module, images: Tensor, batch: Batch) -> list[Prediction]:
        """``run``, and one prediction for each image."""
        output = self.run(model, images, batch)
        if self.output is None:
            return self.decode(output, model, batch.annotations)
        pairs = zip(_split_output(output, len(batch)), batch.annotations, strict=True)
        return [self.decode(self.output(own), model, [annotation])[0] for own, annotation in pairs]

    @abstractmethod
    def parse(self, images: Any, targets: Any) -> Batch:
        """A batch with one target for each image, which ``annotate`` then reads."""

    @abstractmethod
    def read_target(self, target: Any, blank: Annotation, num_classes: int | None) -> Annotation:
        """``blank`` with one image's labelled objects."""

    @abstractmethod
    def decode(
        self, output: Any, model: nn.Module, annotations: Sequence[Annotation]
    ) -> list[Prediction]:
        """The model's output for images of one size."""

    @abstractmethod
    def match(
        self,
        predictions: Sequence[Prediction],
        annotations: Sequence[Annotation],
        probabilities: bool,
    ) -> list[Match]:
        """The objects that are both labelled and predicted."""

    @abstractmethod
    def find(
        self,
        predictions: Sequence[Prediction],
        annotations: Sequence[Annotation],
        slots: Sequence[int],
        probabilities: bool,
    ) -> list[Match]:
        """The model's answer, however weak, at the place of one object of each image."""

    @abstractmethod
    def score(
        self,
        prediction: Prediction,
        annotation: Annotation,
        slots: Sequence[int],
        probabilities: bool,
    ) -> Tensor:
        """For each object, the score of what ``find`` gives, or 0. It never waits for a GPU."""

    @abstractmethod
    def is_detected(
        self,
        prediction: Prediction,
        annotation: Annotation,
        slots: Sequence[int],
        probabilities: bool,
    ) -> Tensor:
        """Likewise, whether the model gets each object right, by more than chance."""

    @abstractmethod
    def shows_class(
        self, prediction: Prediction, annotation: Annotation, probabilities: bool
    ) -> Tensor:
        """Whether the class of the first object is predicted, in an image that should be empty."""

    @abstractmethod
    def predicted_label(
        self, prediction: Prediction, annotation: Annotation, slot: int, probabilities: bool
    ) -> Tensor:
        """The class that the model sees at the place of one object, or -1."""

    @abstractmethod
    def predicted_mask(
        self, prediction: Prediction, label: int | None, probabilities: bool
    ) -> Tensor:
        """Like the scores: 1 where the model predicts ``label``, or any class if that is None."""

    @abstractmethod
    def foreground(
        self, predictions: Sequence[Prediction], size: Size, probabilities: bool
    ) -> Tensor:
        """images × height × width: where the model predicts any class but the background."""

    @abstractmethod
    def support(
        self, original: Prediction, label: int | None, probabilities: bool
    ) -> Callable[[Sequence[Prediction]], Tensor]:
        """Score-CAM's score: how much of ``original`` each changed image's prediction keeps."""

    def start_at(self, scores: Tensor, match: Match) -> Tensor:
        """Where relevance starts for the same object, if the model's scores are these instead."""
        return match.start

    def names(self, given: dict[int, str], num_classes: int | None) -> dict[int, str]:
        """The user's class names by label, checked against the model."""
        return given


def _takes_pixel_mask(model: nn.Module) -> bool:
    return "pixel_mask" in inspect.signature(model.forward).parameters


def _split_output(output: Any, count: int) -> list[Any]:
    """A batch's output as it would be for each image alone."""
    if count == 1:
        return [output]
    if isinstance(output, list | tuple) and output and isinstance(output[0], Mapping):
        if len(output) != count:
            raise SetupError(f"The model gave {len(output)} results for {count} images.")
        return [[each] for each in output]

    def part(place: int) -> Any:
        return tree_map_only(
            Tensor, lambda t: t[place : place + 1] if t.shape[:1] == (count,) else t, output
        )

    return [part(place) for place in range(count)]
