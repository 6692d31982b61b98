"""One class for each kind of class activation map. They share their masked images."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from functools import partial
from typing import Literal, SupportsIndex

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import InterpolationMode, affine

from ..errors import SetupError
from ..isolation import full_precision
from ..model import FrozenModel
from ..tasks import Batch, Detection, Prediction
from .activations import find_frame, unit_range
from .backward import grad_cams, lrp_heatmaps
from .crown import SoftmaxSum, box_scores, score_map
from .eigen import eigen_map
from .inputs import CamInput, CamSettings

MethodName = Literal[
    "crown_cam", "score_cam", "augmented_score_cam", "eigen_cam", "grad_cam", "lrp"
]
#: The classes to map. None stands for all together.
Labels = Sequence[int | None]

# Degrees of rotation, and shares of the width and height to move by.
_AUGMENTATIONS = ((15, 0, 0), (-15, 0, 0), (0, 0.1, 0), (0, -0.1, 0), (0, 0, 0.1), (0, 0, -0.1))


class CamMethod(ABC):
    """Makes one image's maps. It is shown the image masked with each of its ``channels``."""

    channels: Collection[int] = ()

    def __init__(self, image: CamInput, labels: Labels) -> None:
        self.image, self.labels = image, labels

    def add(self, activation: Tensor, masked: Prediction) -> None:
        raise NotImplementedError

    @abstractmethod
    def maps(self) -> list[Tensor]:
        """height × width in [0, 1], for each label."""


class CrownCAM(CamMethod):
    """Marvasti-Zadeh et al., 2023: a map counts, pixel by pixel, by the boxes that it keeps."""

    def __init__(self, image: CamInput, labels: Labels) -> None:
        super().__init__(image, labels)
        if not isinstance(image.model.task, Detection):
            raise SetupError(
                "Crown-CAM compares boxes, so it needs a detector. For segmentation use score_cam, "
                "eigen_cam or grad_cam."
            )
        self._task = image.model.task
        self._boxes = [self._task.final_boxes(image.prediction, label) for label in labels]
        self._sums = [SoftmaxSum(image.blank_map()) for _ in labels]
        if any(len(found.scores) for found in self._boxes):
            self.channels = image.distinct_channels

    def add(self, activation: Tensor, masked: Prediction) -> None:
        size, variance = self.image.activations.frame.size, self.image.settings.variance
        for label, original, total in zip(self.labels, self._boxes, self._sums, strict=True):
            found = self._task.final_boxes(masked, label)
            scores = box_scores(original, found)
            local = score_map(found.corners[scores > 0], scores[scores > 0], size, variance)
            if local.any():
                total.add(local, activation)

    def maps(self) -> list[Tensor]:
        return [total.cam() for total in self._sums]


class ScoreCAM(CamMethod):
    """Wang et al., 2020: a map counts by how much of the prediction it keeps."""

    def __init__(self, image: CamInput, labels: Labels) -> None:
        super().__init__(image, labels)
        support = partial(image.model.task.support, image.prediction)
        self._supports = [support(label, image.has_probabilities) for label in labels]
        self._sums = [SoftmaxSum(image.blank_map()) for _ in labels]
        is_capped = image.settings.channels is not None
        self.channels = image.distinct_channels if is_capped else set(image.activations.varying())

    def add(self, activation: Tensor, masked: Prediction) -> None:
        for support, total in zip(self._supports, self._sums, strict=True):
            total.add(support(masked), activation)

    def maps(self) -> list[Tensor]:
        return [total.cam() for total in self._sums]


class AugmentedScoreCAM(ScoreCAM):
    """The mean of Score-CAM on the image and on six turned or moved copies, each put back."""

    def maps(self) -> list[Tensor]:
        (height, width), ones = self.image.activations.frame.size, self.image.blank_map() + 1
        totals = torch.stack([*super().maps(), ones])
        warp = partial(affine, scale=1.0, shear=[0.0], interpolation=InterpolationMode.BILINEAR)
        for angle, across, down in _AUGMENTATIONS:
            move = [round(across * width), round(down * height)]
            copy = self.image.with_image(warp(self.image.one.images[0], angle, move))
            [maps] = _run(copy, [ScoreCAM(copy, self.labels)])
            totals += warp(torch.stack([*maps, ones]), -angle, [-move[0], -move[1]])
        return list(unit_range(totals[:-1] / totals[-1]))


class EigenCAM(CamMethod):
    """Muhammad and Yeasin, 2020: the maps' first principal component, the same for all classes."""

    def maps(self) -> list[Tensor]:
        return [eigen_map(self.image.activations)] * len(self.labels)


class GradCAM(CamMethod):
    """Selvaraju et al., 2017: a map counts by its mean gradient."""

    def maps(self) -> list[Tensor]:
        return grad_cams(self.image, self.labels)


class LRP(CamMethod):
    """The whole L-CRP heatmap under z⁺."""

    def maps(self) -> list[Tensor]:
        return lrp_heatmaps(self.image, self.labels)


_METHODS: dict[str, type[CamMethod]] = {
    "crown_cam": CrownCAM,
    "score_cam": ScoreCAM,
    "augmented_score_cam": AugmentedScoreCAM,
    "eigen_cam": EigenCAM,
    "grad_cam": GradCAM,
    "lrp": LRP,
}


def read_methods(methods: str | Sequence[str]) -> list[str]:
    names = [methods] if isinstance(methods, str) else list(dict.fromkeys(methods))
    if not names or not set(names) <= _METHODS.keys():
        raise SetupError(f"methods must be some of {tuple(_METHODS)}, not {methods!r}.")
    return names


def check_label(label: object) -> None:
    if label is not None and not (isinstance(label, SupportsIndex) and label >= 0):  # type: ignore[operator]
        raise SetupError(f"label must be a class index, such as 1, not {label!r}.")


def compute_maps(
    model: FrozenModel,
    one: Batch,
    layers: str | Sequence[str],
    methods: Sequence[str],
    labels: Labels,
    settings: CamSettings,
) -> tuple[Prediction, dict[str, list[Tensor]]]:
    """For a batch of one image: the model's own answer, and each method's map for each label."""

    def work() -> tuple[Prediction, dict[str, list[Tensor]]]:
        exact = one.with_images(full_precision(one.stacked()))
        frame = find_frame(
            model.module, exact.images[0], lambda x: next(model.predict(one.with_images(x[None])))
        )
        image = CamInput(model, exact, layers, frame, settings)
        outputs = image.prediction.num_classes
        if outputs and (unknown := set(labels) - {None, *range(max(2, outputs))}):
            raise SetupError(f"label is {unknown.pop()}, but the model has {outputs} outputs.")
        maps = _run(image, [_METHODS[name](image, labels) for name in methods])
        return image.prediction, dict(zip(methods, maps, strict=True))

    return model.call(work)


def _run(image: CamInput, methods: Sequence[CamMethod]) -> list[list[Tensor]]:
    """Each masked image runs once, however many methods want it."""
    channels = sorted({channel for method in methods for channel in method.channels})
    for channel, (activation, masked) in zip(channels, image.masked_passes(channels), strict=True):
        for method in methods:
            if channel in method.channels:
                method.add(activation, masked)
    return [method.maps() for method in methods]
