"""What the rest of the package needs to know of a task."""

from __future__ import annotations

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..errors import SetupError
from .batch import Annotation, Batch
from .forms import describe, split_batch
from .libraries import ask_libraries
from .prediction import Prediction
from .rle import Mask, Size, decode_masks
from .writing import Changes

_OPTIONAL = ("labels", "targets", "mask_labels", "class_labels", "pixel_mask")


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

    @cached_property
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
            return split_usual(batch)
        pair = self.batch(batch)
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise SetupError(f"batch= must return (images, targets), but gave {describe(pair)}.")
        return pair[0], pair[1]

    def annotate(self, batch: Batch, num_classes: int | None) -> Batch:
        """Read the batch's targets. What a mask's values mean depends on the model's classes."""
        if batch.targets is None:
            return batch
        pairs = zip(batch.targets, batch.annotations, strict=True)
        with self.own_advice():
            annotations = [self.read_target(target, blank, num_classes) for target, blank in pairs]
        return replace(batch, annotations=annotations, targets=None)

    def run(self, model: nn.Module, images: Tensor, batch: Batch) -> Any:
        """The model's output for ``images`` (N × C × H × W), which stand for the batch's own."""
        given, failures = list(images) if batch.as_list else images, []
        try:
            if self.forward is not None:
                return self.forward(model, given)
            inside = None
            if batch.annotations[0].has_pixel_mask:
                inside = decode_masks([each.inside for each in batch.annotations], images.device)
            own = ask_libraries(lambda library: library.network_input(model, images, inside))
            call = partial(model, **_further_arguments(model, inside))
            if own is None and batch.as_list:
                # A list may only be there because the sizes differ, for a model that takes none.
                try:
                    return call(given)
                except (TypeError, AttributeError) as error:
                    failures.append(f"{error!r}, and on them as one tensor")
            return call(images if own is None else own)
        except (SetupError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            reasons = ": ".join([describe(given), *failures, repr(error)])
            raise SetupError(
                f"The model failed on the images {reasons}. If your step "
                f"prepares the images or passes more arguments, do the same in "
                f"task=cw.{type(self).__name__}(forward=lambda model, images: ...). The model is "
                f"a {type(model).__name__}, and a monitor's model= can name another part."
            ) from error

    @contextmanager
    def own_advice(self) -> Iterator[None]:
        """An error that would advise an argument that was given points to that one instead."""
        try:
            yield
        except SetupError as error:
            for name in filter(partial(getattr, self), ("batch", "forward", "output")):
                advice = rf"task=cw\.\w+\({name}=(?:[^()]|\([^()]*\))*\)"
                error.args = tuple(re.sub(advice, f"your {name}= function", t) for t in error.args)
            raise

    def predict(self, model: nn.Module, images: Tensor, batch: Batch) -> list[Prediction]:
        """``run``, and one prediction for each image."""
        with self.own_advice():
            output = self.run(model, images, batch)
            if self.output is None:
                return self.decode(output, model, batch.annotations)
            pairs = zip(_split_output(output, len(batch)), batch.annotations, strict=True)
            return [self.decode(self.output(own), model, [each])[0] for own, each in pairs]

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

    def gradient_start(
        self, prediction: Prediction, label: int | None, probabilities: bool
    ) -> Tensor:
        """Like the scores: the gradient of what Grad-CAM explains."""
        return self.predicted_mask(prediction, label, probabilities)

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

    @abstractmethod
    def finds(
        self,
        prediction: Prediction,
        labels: Sequence[int],
        areas: Sequence[float],
        probabilities: bool,
    ) -> Tensor:
        """For each class, whether an object is predicted. ``areas`` has their usual shares."""

    @abstractmethod
    def write(
        self, changes: Changes, targets: Any, treated: Mapping[int, Annotation], count: int
    ) -> None:
        """Note how the targets of ``count`` images change if some get these labels."""

    def start_at(self, scores: Tensor, match: Match) -> Tensor:
        """Where relevance starts for the same object, if the model's scores are these instead."""
        return match.start

    def names(self, given: dict[int, str], num_classes: int | None) -> dict[int, str]:
        """The user's class names by label, checked against the model."""
        return given


def split_usual(batch: Any) -> tuple[Any, Any]:
    """(images, targets) of a library's batch, or of a plain one."""
    return ask_libraries(lambda library: library.split(batch)) or split_batch(batch)


def _further_arguments(model: nn.Module, inside: Tensor | None) -> dict[str, Any]:
    """The padding, if it takes that. Labels that it requires serve only its loss."""
    parameters = list(inspect.signature(model.forward).parameters.values())[1:]
    is_required = {each.name: each.default is each.empty for each in parameters}
    given: dict[str, Any] = dict.fromkeys(filter(is_required.get, _OPTIONAL))
    if inside is not None and "pixel_mask" in is_required:
        given["pixel_mask"] = inside.long()
    return given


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
