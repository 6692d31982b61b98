"""What the measures' two steps share.

An update step gives a row of terms for each object, and a compute step takes the sum of such rows.
So sums can be kept for each class, and added over batches and processes.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..errors import SetupError


def mean_terms(values: Tensor) -> Tensor:
    """Adds an axis of two: the value and a 1, or two zeros where the value is NaN."""
    defined = ~values.isnan()
    return torch.stack([values.detach().where(defined, 0), defined], -1).double()


def mean_compute(totals: Tensor) -> Tensor:
    return (totals[..., 0] / totals[..., 1]).float()


def moment_terms(values: Tensor) -> Tensor:
    """objects × n → objects × (n + 1) × (n + 1): the products of a 1 and the values, in pairs."""
    row = torch.cat([values.new_ones(len(values), 1), values], 1)
    return row[:, :, None] * row[:, None]


def moments_compute(totals: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The count, the means, and the covariance of the means, which is NaN under two objects."""
    count = totals[..., :1, :1]
    mean = totals[..., :1, 1:] / count
    spread = totals[..., 1:, 1:] / count - mean.mT * mean
    return count[..., 0, 0], mean[..., 0, :], spread / (count - 1).where(count > 1, torch.nan)


def sum_by_class(terms: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    totals = terms.new_zeros(num_classes, *terms.shape[1:])
    return totals.index_add_(0, labels.to(terms.device).long(), terms)


def check_labels(labels: Tensor, objects: int, num_classes: int) -> None:
    require_tensors(labels=labels)
    if labels.shape != (objects,):
        raise SetupError(
            f"labels must have one class index for each of the {objects} objects, but its shape "
            f"is {tuple(labels.shape)}."
        )
    if ((labels < 0) | (labels >= num_classes) | (labels != labels.long())).any():
        raise SetupError(
            f"labels must be class indices from 0 to {num_classes - 1}, but they run from "
            f"{labels.min():g} to {labels.max():g}. Check num_classes."
        )


def require_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if isinstance(value, dict):
            raise SetupError(f"{name} must be a tensor. Pick one of its layers: {[*value][:8]}.")
        if not isinstance(value, Tensor):
            raise SetupError(f"{name} must be a tensor, not {type(value).__name__}.")
