"""Context reliance: the share of its score that an object loses on foreign backgrounds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ..errors import SetupError
from .terms import moment_terms, moments_compute, require_tensors


@dataclass(frozen=True, eq=False)
class SwapScores:
    """The result of ``swap_backgrounds``. Each tensor has one entry a swap.

    Attributes:
        images: the place in the batch of the object's own image.
        labels: the object's class.
        original: the model's score for it on its own image.
        control: its score pasted on an image that has its class too.
        foreign: its score pasted on an image that lacks its class.
    """

    images: Tensor
    labels: Tensor
    original: Tensor
    control: Tensor
    foreign: Tensor


def context_reliance(control: Tensor, foreign: Tensor) -> Tensor:
    """``1 − mean(foreign) / mean(control)``. NaN if the controls score nothing.

    Args:
        control: scores of pasted objects on backgrounds from images that contain their class:
            one an object, or objects × donors.
        foreign: the same objects' scores on backgrounds from images that lack the class.

    Example:
        >>> context_reliance(torch.tensor([0.9, 0.7]), torch.tensor([0.3, 0.1]))
        tensor(0.7500)
    """
    return _reliance_compute(_reliance_update(control, foreign).sum(0))


def reliance_interval(control: Tensor, foreign: Tensor, confidence: float = 0.95) -> Tensor:
    """The lower and upper bound of ``context_reliance``, for objects that are independent.

    The donors of one object count as one observation. NaN for fewer than two objects.
    """
    return _interval_compute(_reliance_update(control, foreign).sum(0), confidence)


def _reliance_update(control: Tensor, foreign: Tensor) -> Tensor:
    """The ``moment_terms`` of each object's two scores."""
    require_tensors(control=control, foreign=foreign)
    if not {control.ndim, foreign.ndim} <= {1, 2} or len(control) != len(foreign):
        raise SetupError(
            "control and foreign must have one score, or one row of scores, for each object, but "
            f"their shapes are {tuple(control.shape)} and {tuple(foreign.shape)}."
        )
    sides = [scores.detach().double() for scores in (control, foreign)]
    if not all((scores.isfinite() & (scores >= 0)).all() for scores in sides):
        raise SetupError(
            "Scores must be finite and 0 or more. Pass probabilities, not logits, and 0 for an "
            "object that was missed."
        )
    pairs = torch.stack([s if s.ndim == 1 else s.flatten(1).mean(1) for s in sides], 1)
    return moment_terms(pairs)


def _reliance_compute(totals: Tensor) -> Tensor:
    control, foreign = moments_compute(totals)[1].unbind(-1)
    return torch.where(control > 0, 1 - foreign / control, torch.nan).float()


def _interval_compute(totals: Tensor, confidence: float) -> Tensor:
    if not 0 < confidence < 1:
        raise SetupError(f"confidence must lie between 0 and 1, such as 0.95, not {confidence}.")
    if totals.ndim > 2:
        return torch.stack([_interval_compute(each, confidence) for each in totals])
    count, mean, covariance = (each.cpu().numpy() for each in moments_compute(totals))
    risk = (1 - confidence) / 2
    bounds = _bounds(mean, covariance, int(count), int(count), (risk, risk))
    return torch.tensor(bounds, device=totals.device)


def clustered_bounds(
    pairs: np.ndarray,
    images: Sequence[Sequence[object]],
    risks: tuple[float, float],
    scenes: Sequence[Sequence[object]] = (),
) -> tuple[float, float]:
    """Bounds for swaps (n × 2: control, foreign) that share images.

    ``images[0]`` names the image that each swap's object came from, and the others its donors.
    ``scenes`` likewise names the groups of those images, such as the videos that they are from.
    ``risks`` are the chances that the truth lies below and above the bounds.
    """
    residuals = (pairs - pairs.mean(0)) / len(pairs)

    def spread(names: Sequence[object]) -> tuple[np.ndarray, int]:
        numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        sums = np.zeros((len(numbers), 2))
        np.add.at(sums, [numbers[name] for name in names], residuals)
        return sums.T @ sums * len(sums) / max(1, len(sums) - 1), len(sums)

    def added(together: np.ndarray, apart: np.ndarray) -> np.ndarray:
        """What sharing adds. Chance can make that negative, which must not narrow the bounds."""
        values, vectors = np.linalg.eigh(together - apart)
        positive: np.ndarray = (vectors * values.clip(min=0)) @ vectors.T
        return positive

    spreads = [spread(names) for names in images]
    (covariance, objects), alone = spreads[0], spread(range(len(pairs)))[0]
    covariance = covariance + sum(added(together, alone) for together, _ in spreads[1:])
    fewest = min(count for _, count in spreads)
    between = [
        (added(together, apart), count)
        for (together, count), (apart, own) in zip(map(spread, scenes), spreads, strict=False)
        if 1 < count < own
    ]

    def widened(risk: float) -> np.ndarray:
        """What differs between a few scenes is known only as well as so few can tell."""
        usual = student_quantile(risk, max(1, fewest - 1))
        parts = (part * max(1, student_quantile(risk, n - 1) / usual) ** 2 for part, n in between)
        total: np.ndarray = covariance + sum(parts)
        return total

    lower, upper = (_bounds(pairs.mean(0), widened(r), objects, fewest, risks) for r in risks)
    return lower[0], upper[1]


def _bounds(
    mean: np.ndarray, covariance: np.ndarray, objects: int, groups: int, risks: tuple[float, float]
) -> tuple[float, float]:
    """Fieller's interval: the ratios ρ for which ``foreign − ρ · control`` could have mean 0."""
    control, foreign = mean
    if groups < 2 or not control > 0:
        return math.nan, math.nan

    def ratio(risk: float, side: int) -> float:
        # A few objects that all agree say little about the next. So the lower bound allows for
        # one more that loses nothing, and the upper bound for one that loses all.
        surprise = control - foreign if side > 0 else control
        foreign_variance = covariance[1, 1] + (surprise / objects) ** 2
        t_squared = student_quantile(risk, groups - 1) ** 2
        a = control**2 - t_squared * covariance[0, 0]
        b = control * foreign - t_squared * covariance[0, 1]
        c = foreign**2 - t_squared * foreign_variance
        if a <= 0:
            return side * math.inf
        return float((b + side * math.sqrt(max(0, b * b - a * c))) / a)

    return 1 - ratio(risks[0], 1), 1 - max(0.0, ratio(risks[1], -1))


@cache
def student_quantile(tail: float, degrees: int) -> float:
    """The value that Student's t exceeds with the chance ``tail``."""
    # With t = √degrees · cot(angle), the density is sin(angle) ** (degrees − 1).
    angles = np.linspace(0, np.pi / 2, 50_001)
    density = np.sin(angles) ** (degrees - 1)
    mass = np.append(0, np.cumsum(density[1:] + density[:-1]))
    return math.sqrt(degrees) / math.tan(np.interp(2 * tail, mass / mass[-1], angles))
