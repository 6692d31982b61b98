"""What the rest of the package needs to know of a task."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..errors import SetupError
from .batches import describe, split_batch

if TYPE_CHECKING:
    from .detections import Detections


@dataclass(frozen=True)
class Sample:
    """One image (channels × height × width) with its labels.

    ``listed`` says that the batch held a list of images, which the model then gets too.
    ``pixel_mask`` is height × width, and false on padding.
    """

    image: Tensor
    listed: bool
    pixel_mask: Tensor | None

    @property
    def size(self) -> tuple[int, int]:
        return self.image.shape[-2], self.image.shape[-1]

    @property
    def has_outlines(self) -> bool:
        """False if the labels are only boxes."""
        return True

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in self._tensors().values())

    def _tensors(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def copy_to(self, device: torch.device | str) -> Sample:
        """A copy that shares no memory with the batch."""
        copies: dict[str, Any] = {
            name: value.detach().to(device, copy=True) for name, value in self._tensors().items()
        }
        return replace(self, **copies)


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
    def is_finite(self) -> bool:
        # The ends are NaN if any value is, and need no copy of the scores.
        return not self.scores.numel() or bool(torch.stack(self.scores.aminmax()).isfinite().all())

    @cached_property
    def winners(self) -> Tensor:
        """Where the scores' first axis is the classes: the highest at each place."""
        return self.scores.max(0)[1]

    @cached_property
    def log_total(self) -> Tensor:
        """Likewise, the log of the softmax's denominator."""
        return self.scores.logsumexp(0)


@dataclass(frozen=True)
class Target:
    """A labelled object. ``region`` (the object) and ``valid`` (not ignored) are height × width.

    ``independent`` says that its class is a yes or no of its own.
    """

    slot: int
    label: int
    region: Tensor
    valid: Tensor
    corners: Tensor | None = None
    independent: bool = False


@dataclass(frozen=True)
class Match:
    """A labelled object that the model also predicted.

    ``slot`` is its key in ``Task.labelled``. Relevance starts as ``start`` at ``scores[index]``.
    ``region`` (the object) and ``valid`` (what is not ignored) are height × width.
    """

    slot: int
    label: int
    score: float
    index: int
    start: Tensor
    region: Tensor
    valid: Tensor
    box: tuple[float, float, float, float] | None = None

    @property
    def background(self) -> Tensor:
        return self.valid & ~self.region


class Task(ABC):
    """Turns batches into samples, and a model's output into objects."""

    has_boxes: ClassVar[bool] = False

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

    def predict(self, model: nn.Module, image: Tensor, sample: Sample) -> Prediction:
        """Run the model on ``image``, which stands for the sample's own."""
        return self.predict_all(model, image[None], sample)[0]

    def predict_all(self, model: nn.Module, batch: Tensor, sample: Sample) -> list[Prediction]:
        """The same for several variants of the sample's image, in one pass."""
        output = self.run(model, batch, sample)
        count = len(batch)
        outputs = [output] if count == 1 else [_one_of(output, i, count) for i in range(count)]
        if self.output is not None:
            outputs = list(map(self.output, outputs))
        return [self.read(each, model, sample) for each in outputs]

    def run(self, model: nn.Module, batch: Tensor, sample: Sample) -> Any:
        images = list(batch) if sample.listed else batch
        try:
            if self.forward is not None:
                return self.forward(model, images)
            if sample.pixel_mask is not None and _takes_pixel_mask(model):
                return model(images, pixel_mask=sample.pixel_mask.repeat(len(batch), 1, 1).long())
            return model(images)
        except (SetupError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            name = type(self).__name__
            raise SetupError(
                f"The model failed on the images {describe(images)}: {error!r}. If your step "
                f"prepares the images or passes more arguments, do the same in task=cw.{name}("
                "forward=lambda model, images: ...), or name the network with model=."
            ) from error

    @abstractmethod
    def samples(self, images: Any, targets: Any) -> list[Sample]:
        """One sample an image."""

    @abstractmethod
    def read(self, output: Any, model: nn.Module, sample: Sample) -> Prediction:
        """The model's output for a batch of one image."""

    @abstractmethod
    def labelled(self, sample: Sample, num_classes: int | None) -> dict[int, int]:
        """The class of each labelled object, by a slot number that is unique in the sample."""

    @abstractmethod
    def match(self, prediction: Prediction, sample: Sample, probabilities: bool) -> list[Match]:
        """The objects that are both labelled and predicted."""

    @abstractmethod
    def targets(self, sample: Sample, num_classes: int | None) -> dict[int, Target]:
        """The labelled objects by their slot."""

    @abstractmethod
    def find(self, prediction: Prediction, target: Target, probabilities: bool) -> Match | None:
        """The model's answer at the place of ``target``, however weak."""

    @abstractmethod
    def scores_at(
        self, prediction: Prediction, targets: Sequence[Target], probabilities: bool
    ) -> Tensor:
        """For each target, the score of what ``find`` gives, or 0. It never waits for a GPU."""

    @abstractmethod
    def recognises(
        self, prediction: Prediction, targets: Sequence[Target], probabilities: bool
    ) -> Tensor:
        """Likewise, whether the model gets each target right, by more than chance."""

    @abstractmethod
    def claims(self, prediction: Prediction, label: int | None, probabilities: bool) -> Tensor:
        """Like the scores: 1 where the model predicts ``label``, or any class if that is None."""

    @abstractmethod
    def support(
        self, original: Prediction, label: int | None, probabilities: bool
    ) -> Callable[[Prediction], Tensor]:
        """Score-CAM's score: how much of ``original`` the prediction for a changed image keeps."""

    @abstractmethod
    def map_labels(self, targets: Collection[Target]) -> list[int | None]:
        """What to make one image's activation maps for. None stands for all classes together."""

    def boxes(self, prediction: Prediction, label: int | None) -> Detections:
        """The final boxes of ``label``, or of all classes."""
        raise SetupError(
            "Crown-CAM compares boxes, so it needs a detector. For segmentation use score_cam, "
            "eigen_cam or grad_cam."
        )

    def start_at(self, scores: Tensor, match: Match) -> Tensor:
        """Where relevance starts for the same object, if the model's scores are these instead."""
        return match.start

    def names(self, given: dict[int, str], num_classes: int | None) -> dict[int, str]:
        """The user's class names by label, checked against the model."""
        return given


def _takes_pixel_mask(model: nn.Module) -> bool:
    return "pixel_mask" in inspect.signature(model.forward).parameters


def _one_of(output: Any, place: int, count: int) -> Any:
    """A batch's output as it would be for that image alone."""
    if isinstance(output, list) and len(output) == count and isinstance(output[0], Mapping):
        return [output[place]]
    return tree_map_only(
        Tensor, lambda t: t[place : place + 1] if t.shape[:1] == (count,) else t, output
    )
