"""The steps of Crown-CAM (Marvasti-Zadeh et al., 2023)."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor
from torchvision.ops import box_iou

from ..functional.regions import pixel_bounds
from ..tasks.detections import Detections
from .activations import Activations, unit_range


def kl_divergences(activations: Activations, numbers: Sequence[int]) -> Tensor:
    """Equation 1: each map as a distribution over the pixels, against the mean of the others."""

    def distributions() -> Iterator[Tensor]:
        for maps in activations.maps(numbers):
            scaled = unit_range(maps)
            yield scaled.div_(scaled.sum((1, 2), keepdim=True).clamp(min=1))

    total = reduce(Tensor.add_, (part.sum(0) for part in distributions()))
    # Numbers, since small tensors kept between the large ones stop their memory from being reused.
    divergences: list[float] = []
    for part in distributions():
        others = (total - part).div_(max(1, len(numbers) - 1)).clamp_(min=1e-20)
        divergences += part.xlogy_(others.reciprocal_().mul_(part)).sum((1, 2)).tolist()
    return torch.tensor(divergences, dtype=torch.float64)


def box_scores(original: Detections, masked: Detections) -> Tensor:
    """Equation 3, for each masked box and the original box of its class that it overlaps most."""
    if not len(original.scores):
        return torch.zeros_like(masked.scores)
    same_class = masked.labels[:, None] == original.labels
    overlap, partner = (box_iou(masked.corners, original.corners).nan_to_num() * same_class).max(1)
    return (overlap + (original.scores[partner] - masked.scores).abs()) * (overlap > 0)


def score_map(corners: Tensor, scores: Tensor, size: tuple[int, int], variance: float) -> Tensor:
    """Equation 4: a Gaussian over each box as [-1, 1]², as high as its score; then the maximum."""
    profiles = []
    for axis, length in ((1, size[0]), (0, size[1])):
        starts, ends = corners[:, axis], corners[:, axis + 2]
        centres = torch.arange(length, device=corners.device) + 0.5
        places = (2 * centres - (starts + ends)[:, None]) / (ends - starts).clamp(min=1)[:, None]
        profiles.append((-(places**2) / (2 * variance)).exp())
    canvas, bounds = scores.new_zeros(size), pixel_bounds(corners, size).tolist()
    for down, across, (left, top, right, bottom) in zip(
        profiles[0] * scores[:, None], profiles[1], bounds, strict=True
    ):
        canvas[top:bottom, left:right].clamp_(min=down[top:bottom, None] * across[left:right])
    return canvas


class SoftmaxSum:
    """``Σ softmax(scores) · maps`` over maps that arrive one at a time.

    A score is one number for Score-CAM, and one a pixel for Crown-CAM (equation 5).
    """

    def __init__(self, like: Tensor) -> None:
        self._weighted, self._weights = torch.zeros_like(like), like.new_zeros(())
        self._highest = like.new_full((), -torch.inf)

    def add(self, score: Tensor, activation: Tensor) -> None:
        highest = torch.maximum(self._highest, score.max())
        earlier, weight = (self._highest - highest).exp(), (score - highest).exp()
        self._weighted.mul_(earlier).addcmul_(weight, activation)
        self._weights, self._highest = self._weights * earlier + weight, highest

    def cam(self) -> Tensor:
        """All zero if no map was added."""
        weights = self._weights.clamp(min=torch.finfo(self._weights.dtype).tiny)
        return unit_range((self._weighted / weights).relu())
