"""The steps of Crown-CAM (Marvasti-Zadeh et al., 2023)."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor
from torchvision.ops import box_iou

from ..batching import on_device, values_at_once
from ..functional.regions import pixel_bounds
from ..tasks.detection import CONFIDENT
from ..tasks.detections import Detections
from .activations import Activations, unit_range


def kl_divergences(activations: Activations, numbers: Sequence[int]) -> Tensor:
    """Equation 1: each map as a distribution over the pixels, against the mean of the others."""

    def distributions() -> Iterator[Tensor]:
        for maps in activations.maps(numbers):
            scaled = unit_range(maps)
            yield scaled.div_(scaled.sum((1, 2), keepdim=True).clamp(min=1))

    total = reduce(Tensor.add_, (part.sum(0) for part in distributions()))
    # Filled in, since small tensors kept between the large ones stop their memory's reuse.
    divergences, done = total.new_zeros(len(numbers)), 0
    for part in distributions():
        others = (total - part).div_(max(1, len(numbers) - 1)).clamp_(min=1e-20)
        terms = part.xlogy_(others.reciprocal_().mul_(part))
        divergences[done : done + len(part)] = terms.sum((1, 2))
        done += len(part)
    return divergences


def least_score(original: Detections) -> float:
    """For signed maps, whose masks hide little. Weak boxes would outshine the objects there."""
    return min(CONFIDENT, max(original.scores.tolist(), default=0) / 2)


def with_score(boxes: Detections, least: float) -> Detections:
    return boxes.take((boxes.scores >= least).nonzero()[:, 0])


def box_scores(original: Detections, masked: Detections) -> Tensor:
    """Equation 3, for each masked box and the original box of its class that it overlaps most."""
    if not len(original.scores):
        return torch.zeros_like(masked.scores)
    same_class = masked.labels[:, None] == original.labels
    overlap, partner = (box_iou(masked.corners, original.corners).nan_to_num() * same_class).max(1)
    return (overlap + (original.scores[partner] - masked.scores).abs()) * (overlap > 0)


def score_maps(
    corners: Sequence[Tensor], scores: Sequence[Tensor], like: Tensor, variance: float
) -> Tensor:
    """Equation 4: a Gaussian over each box as [-1, 1]², as high as its score; then the maximum.

    Each image has its boxes and scores on the host. The maps are ``like`` images × height × width.
    """
    canvas, (height, width) = like.new_zeros(like.shape), like.shape[1:]
    images = torch.arange(len(like)).repeat_interleave(torch.tensor(list(map(len, scores))))
    boxes, heights = torch.cat(list(corners)), torch.cat(list(scores))
    bounds = pixel_bounds(boxes, (height, width))
    sides = bounds[:, 2:] - bounds[:, :2]
    drawn = ((heights > 0) & (sides > 0).all(1)).nonzero()[:, 0]
    # Boxes of like size are drawn together, each in a window as large as the largest of them.
    sizes = sides[drawn].log2().ceil() @ torch.tensor([1.0, 32.0])
    for size in sizes.unique():
        alike = drawn[sizes == size]
        columns, rows = sides[alike].amax(0).tolist()
        for own in alike.split(max(1, values_at_once(like.device) // 4 // (rows * columns))):
            down, row = _profiles(boxes[own, 1::2], bounds[own, 1::2], rows, variance)
            across, column = _profiles(boxes[own, 0::2], bounds[own, 0::2], columns, variance)
            given = (
                down * heights[own, None],
                across,
                (images[own, None] * height + row) * width,
                column,
            )
            down, across, row, column = (on_device(each, like.device) for each in given)
            values, places = down[..., None] * across[:, None], row[..., None] + column[:, None]
            canvas.view(-1).scatter_reduce_(0, places.view(-1), values.view(-1).to(like), "amax")
    return canvas


def _profiles(ends: Tensor, bounds: Tensor, length: int, variance: float) -> tuple[Tensor, Tensor]:
    """boxes × length along one axis: the Gaussian, and its pixels. The last pixel repeats."""
    pixels = (bounds[:, :1] + torch.arange(length)).clamp(max=bounds[:, 1:] - 1)
    starts, stops = ends[:, :1], ends[:, 1:]
    places = (2 * pixels + 1 - (starts + stops)) / (stops - starts).clamp(min=1)
    return (-(places**2) / (2 * variance)).exp(), pixels
