"""How much there is to read in concept explanations: appendix A.4 of the L-CRP paper."""

from __future__ import annotations

import torch
from torch import Tensor

from ..errors import SetupError
from .context import relevance_share
from .terms import check_labels, require_tensors, sum_by_class

FIGURES = ("variation", "share")
_COVERED = 0.8


def concept_complexity(attributions: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Each object's attributions are scaled to an absolute sum of one. All-zero rows are left out.

    Args:
        attributions: objects × concepts.
        labels: each object's class index.

    Returns:
        ``variation`` (equation A.6): a concept's standard deviation within a class, averaged over
        the concepts and over the classes with two objects or more. ``share``: the mean share of
        the concepts that holds 80 % of an object's attribution.

    Example:
        >>> concept_complexity(torch.tensor([[9.0, 1], [1, 1]]), torch.tensor([0, 0]))
        {'variation': tensor(0.2828), 'share': tensor(0.7500)}
    """
    terms = _complexity_update(attributions, labels)
    classes = int(labels.max()) + 1 if labels.numel() else 1
    check_labels(labels, len(terms), classes)
    return _complexity_compute(sum_by_class(terms, labels, classes))


def _complexity_update(attributions: Tensor, labels: Tensor) -> Tensor:
    """For each object: a 1, the share of the concepts that it needs, its shares, their squares."""
    require_tensors(attributions=attributions, labels=labels)
    if attributions.ndim != 2 or labels.shape != attributions.shape[:1]:
        raise SetupError(
            "attributions must be objects × concepts, with one label an object, but the shapes are "
            f"{tuple(attributions.shape)} and {tuple(labels.shape)}."
        )
    if not attributions.isfinite().all():
        raise SetupError("attributions has NaN or infinite values. Leave those objects out.")
    shares = relevance_share(attributions.detach().double())
    held = shares.abs().sort(descending=True)[0].cumsum(1)
    needed = ((held < _COVERED - 1e-9).sum(1, keepdim=True) + 1).double() / shares.shape[1]
    terms = torch.cat([torch.ones_like(needed), needed, shares, shares**2], 1)
    return terms.where(attributions.any(1, keepdim=True), 0)


def _complexity_compute(totals: Tensor, per_class: bool = False) -> dict[str, Tensor]:
    """``totals`` has a row for each class."""
    counts, needed, (sums, squares) = totals[:, :1], totals[:, 1], totals[:, 2:].chunk(2, 1)
    variance = ((squares - sums**2 / counts) / (counts - 1)).where(counts > 1, torch.nan)
    variation = variance.clamp(min=0).sqrt().mean(1)
    if per_class:
        return {"variation": variation.float(), "share": (needed / counts[:, 0]).float()}
    return {
        "variation": variation.nanmean().float(),
        "share": (needed.sum() / counts.sum()).float(),
    }
