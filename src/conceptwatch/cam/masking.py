"""One class for each map that needs masked images. They share those of an image."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import InterpolationMode, affine

from ..batching import on_device
from ..errors import SetupError
from ..tasks import Detection, Prediction
from ..tasks.detections import on_host
from .activations import unit_range
from .backward import Labels
from .crown import box_scores, least_score, score_maps, with_score
from .inputs import CamInput

# Degrees of rotation, and shares of the width and height to move by.
_AUGMENTATIONS = ((15, 0, 0), (-15, 0, 0), (0, 0.1, 0), (0, -0.1, 0), (0, 0, 0.1), (0, 0, -0.1))
_NOT_POSITIVE = "the weighted maps are nowhere positive; name the activation after this layer"


class MaskingMethod(ABC):
    """Makes one image's maps. It is shown the image masked with each of its ``channels``."""

    channels: Sequence[int] = ()

    def __init__(self, image: CamInput, labels: Labels) -> None:
        self.image, self.labels = image, labels

    @abstractmethod
    def why_blank(self, place: int) -> str | None:
        """For a label whose map is all zero. None if the model predicts nothing to explain."""

    @abstractmethod
    def add(self, activations: Tensor, masked: Sequence[Prediction]) -> None:
        """The next maps, upsampled, and the model's answers for them."""

    @abstractmethod
    def maps(self) -> list[Tensor]:
        """height × width in [0, 1], for each label."""


class CrownCAM(MaskingMethod):
    """Marvasti-Zadeh et al., 2023: a map counts, pixel by pixel, by the boxes that it keeps."""

    def __init__(self, image: CamInput, labels: Labels) -> None:
        super().__init__(image, labels)
        if not isinstance(image.model.task, Detection):
            raise SetupError(
                "Crown-CAM compares boxes, so it needs a detector. For segmentation use score_cam, "
                "eigen_cam or grad_cam."
            )
        self._task = image.model.task
        found = [self._task.final_boxes([image.prediction], label)[0] for label in labels]
        self._least = [least_score(own) if image.activations.are_signed else 0.0 for own in found]
        self._boxes = list(map(with_score, found, self._least))
        self._weighted, self._weights = image.blank_map.repeat(2, len(labels), 1, 1)
        if any(len(found.scores) for found in self._boxes):
            self.channels = image.distinct_channels

    def add(self, activations: Tensor, masked: Sequence[Prediction]) -> None:
        """Equation 5. Scores are at most 2, so the softmax's terms can be added as they come."""
        masked, variance = on_host(masked), self.image.settings.variance
        if self.image.activations.are_signed:
            # As they are they would cancel, and the level of the largest values would prevail.
            activations = unit_range(activations)
        for place, (label, original) in enumerate(zip(self.labels, self._boxes, strict=True)):
            least = self._least[place]
            found = [with_score(each, least) for each in self._task.final_boxes(masked, label)]
            scores = [box_scores(original, each) for each in found]
            local = score_maps([each.corners for each in found], scores, activations, variance)
            weights = local.exp().mul_(local.amax((1, 2), keepdim=True) > 0)
            self._weights[place] += weights.sum(0)
            self._weighted[place] += weights.mul_(activations).sum(0)

    def why_blank(self, place: int) -> str | None:
        if not len(self._boxes[place].scores):
            return None
        return _NOT_POSITIVE if self._weights[place].any() else "no masked image kept a detection"

    def maps(self) -> list[Tensor]:
        return list(unit_range((self._weighted / self._weights.clamp(min=1)).relu()))


class ScoreCAM(MaskingMethod):
    """Wang et al., 2020: a map counts by how much of the prediction it keeps."""

    def __init__(self, image: CamInput, labels: Labels) -> None:
        super().__init__(image, labels)
        support = partial(image.model.task.support, image.prediction)
        self._supports = [support(label, image.has_probabilities) for label in labels]
        self._scores: list[Tensor] = []
        is_capped = image.settings.channels is not None
        self.channels = image.distinct_channels if is_capped else image.varying_channels

    def add(self, activations: Tensor, masked: Sequence[Prediction]) -> None:
        self._scores.append(torch.stack([support(masked) for support in self._supports]))

    def why_blank(self, place: int) -> str | None:
        return _NOT_POSITIVE if self._scores else "the layer's maps are constant"

    def maps(self) -> list[Tensor]:
        activations = self.image.activations
        weights = self.image.blank_map.new_zeros(
            len(self.labels), sum(map(len, activations.levels))
        )
        if self._scores:
            places = on_device(self.channels, weights.device)
            weights[:, places] = torch.cat(self._scores, 1).softmax(1).to(weights)
        levels = activations.weighted_sums(weights)
        if activations.are_signed:
            # A level of large negative values would blank the others.
            levels = unit_range(levels.relu())
        return list(unit_range(levels.sum(0).relu()))


class AugmentedScoreCAM(ScoreCAM):
    """The mean of Score-CAM on the image and on six turned or moved copies, each put back."""

    def maps(self) -> list[Tensor]:
        (height, width), ones = self.image.activations.frame.size, self.image.blank_map + 1
        totals = torch.stack([*super().maps(), ones])
        warp = partial(affine, scale=1.0, shear=[0.0], interpolation=InterpolationMode.BILINEAR)
        for angle, across, down in _AUGMENTATIONS:
            move = [round(across * width), round(down * height)]
            copy = self.image.with_image(warp(self.image.one.images[0], angle, move))
            [maps] = run_masked(copy, [ScoreCAM(copy, self.labels)])
            totals += warp(torch.stack([*maps, ones]), -angle, [-move[0], -move[1]])
        return list(unit_range(totals[:-1] / totals[-1]))


def run_masked(image: CamInput, methods: Sequence[MaskingMethod]) -> list[list[Tensor]]:
    """Each masked image runs once, however many methods want it."""
    wanted = [set(method.channels) for method in methods]
    for numbers, activations, masked in image.masked_passes(sorted(set().union(*wanted))):
        for method, own in zip(methods, wanted, strict=True):
            if places := [place for place, number in enumerate(numbers) if number in own]:
                chosen = activations[on_device(places, activations.device)]
                method.add(chosen, [masked[place] for place in places])
    return [method.maps() for method in methods]
