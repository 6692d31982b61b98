"""The areas of concept flipping and insertion curves: section 4.1.1 of the L-CRP paper."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from ..errors import SetupError
from .terms import moment_terms, moments_compute, require_tensors

Mode = Literal["flipping", "insertion"]
FIGURES = ("area", "area_error", "normalised", "normalised_error", "margin", "margin_error")


def curve_area(curves: Tensor, mode: Mode) -> Tensor:
    """The area over each flipping curve, or under each insertion curve, from its first value."""
    change = torch.trapezoid(curves - curves[:, :1], dx=1 / (curves.shape[1] - 1))
    return -change if mode == "flipping" else change


def concept_faithfulness(
    curves: Tensor, random: Tensor | None = None, mode: Mode = "flipping"
) -> dict[str, Tensor]:
    """How quickly a ranking of concepts takes the logit away, or brings it back.

    Args:
        curves: objects × points: the logit at evenly spaced shares of the concepts, from none
            flipped (or inserted) to all. ``cw.flip_curves`` gives them.
        random: the same objects' curves for a random ranking.
        mode: ``"flipping"`` or ``"insertion"``.

    Returns:
        ``area``, in logits, as in the paper. ``normalised``: the area as a share of what the whole
        layer adds to the logit, so 0.5 for a straight line. ``margin``: that less the random
        ranking's, NaN without ``random``. Each has its standard error, such as ``margin_error``.

    Example:
        >>> ranked, random = torch.tensor([[4.0, 0, 0]]), torch.tensor([[4.0, 2, 0]])
        >>> figures = concept_faithfulness(ranked, random)
        >>> figures["area"], figures["normalised"], figures["margin"]
        (tensor(3.), tensor(0.7500), tensor(0.2500))
    """
    return _faithfulness_compute(_faithfulness_update(curves, random, mode).sum(0))


def check_mode(mode: str) -> None:
    if mode not in ("flipping", "insertion"):
        raise SetupError(f"mode must be 'flipping' or 'insertion', not {mode!r}.")


def _faithfulness_update(curves: Tensor, random: Tensor | None, mode: Mode) -> Tensor:
    """The ``moment_terms`` of each object's area, margin and range."""
    check_mode(mode)
    require_tensors(curves=curves, random=curves if random is None else random)
    given = [each.detach().double() for each in (curves, random) if each is not None]
    if any(each.ndim != 2 or each.shape[1] < 2 or len(each) != len(curves) for each in given):
        raise SetupError(
            "Curves must be objects × points, with at least two points and the same objects, but "
            f"the shapes are {[tuple(each.shape) for each in given]}."
        )
    if not all(each.isfinite().all() for each in given):
        raise SetupError("A curve has NaN or infinite values. Leave that object out.")
    area = curve_area(given[0], mode)
    margin = area - (torch.nan if random is None else curve_area(given[1], mode))
    return moment_terms(torch.stack([area, margin, (given[0][:, 0] - given[0][:, -1]).abs()], 1))


def _faithfulness_compute(totals: Tensor) -> dict[str, Tensor]:
    _, mean, covariance = moments_compute(totals)
    scale = mean[..., 2].where(mean[..., 2] > 0, torch.nan)
    values = [mean[..., 0], covariance[..., 0, 0].clamp(min=0).sqrt()]
    for term in (0, 1):
        ratio = mean[..., term] / scale
        variance = (
            covariance[..., term, term]
            - 2 * ratio * covariance[..., term, 2]
            + ratio**2 * covariance[..., 2, 2]
        )
        values += [ratio, variance.clamp(min=0).sqrt() / scale]
    return {name: value.float() for name, value in zip(FIGURES, values, strict=True)}
