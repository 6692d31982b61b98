"""Background sensitivity: equation 9 of the L-CRP paper (Dreyer et al., 2023)."""

from __future__ import annotations

import torch
from torch import Tensor

from ..errors import SetupError
from .terms import mean_compute, mean_terms, require_tensors


def _sensitivity_update(relevance: Tensor, perturbed: Tensor) -> Tensor:
    """objects × concepts × 2: the ``mean_terms`` of equation 9."""
    require_tensors(relevance=relevance, perturbed=perturbed)
    if perturbed.ndim == 2:
        perturbed = perturbed[:, None]
    if perturbed.ndim != 3 or perturbed.shape[::2] != relevance.shape:
        raise SetupError(
            "relevance must be objects × concepts and perturbed objects × perturbations × "
            f"concepts, but the shapes are {tuple(relevance.shape)} and {tuple(perturbed.shape)}."
        )
    if not (relevance.isfinite().all() and perturbed.isfinite().all()):
        raise SetupError("The relevance has NaN or infinite values. Leave those objects out.")
    before, after = relevance.detach().float()[:, None], perturbed.detach().float()
    larger = torch.maximum(before.abs(), after.abs())
    # Relevance that changes its sign would give up to 2, and the paper's range ends at 1.
    terms = ((before - after).abs() / larger).clamp(max=1)
    return mean_terms(terms).sum(1)


def background_sensitivity(
    relevance: Tensor, perturbed: Tensor, per_concept: bool = False
) -> Tensor:
    """Equation 9: the mean of ``|R − R̃| / max(|R|, |R̃|)``, in [0, 1].

    A concept with no relevance before or after is left out; with none left the result is NaN.
    ``cw.perturb_backgrounds`` gives both arguments.

    Args:
        relevance: objects × concepts.
        perturbed: objects × perturbations × concepts, on perturbed backgrounds.
        per_concept: give one value a concept instead of the mean over all.

    Example:
        >>> background_sensitivity(torch.tensor([[4.0]]), torch.tensor([[[4.0], [1.0]]]))
        tensor(0.3750)
    """
    totals = _sensitivity_update(relevance, perturbed).sum(0)
    return mean_compute(totals if per_concept else totals.sum(0))
