"""Context scores: equation 8 of the L-CRP paper (Dreyer et al., 2023)."""

from __future__ import annotations

import torch
from torch import Tensor

from ..errors import SetupError
from .terms import mean_compute, mean_terms, require_tensors


def background_share(background_mass: Tensor, total_mass: Tensor) -> Tensor:
    """One object's term of equation 8, from its two sums. NaN where there is no positive mass."""
    return torch.where(total_mass > 0, (background_mass / total_mass).clamp(0, 1), torch.nan)


def object_context(
    attributions: Tensor, background: Tensor, ignore: Tensor | None = None
) -> Tensor:
    """The share of each map's positive attribution that lies on the background.

    Args:
        attributions: objects × concepts × height × width, or objects × height × width.
        background: objects × height × width; 1 outside the object and 0 on it.
        ignore: like ``background``; 1 on pixels that are neither.

    Returns:
        objects × concepts (or one value an object) in [0, 1]. NaN where nothing is positive, or
        no pixel is background.
    """
    require_tensors(attributions=attributions, background=background)
    if attributions.ndim == 3:
        return object_context(attributions[:, None], background, ignore)[:, 0]
    if attributions.ndim != 4:
        raise SetupError(
            "attributions must be objects × concepts × height × width, or objects × height × "
            f"width, but the shape is {tuple(attributions.shape)}."
        )
    positive = attributions.to(torch.promote_types(attributions.dtype, torch.float32)).clamp(min=0)
    outside = _as_weights("background", background, positive)
    valid = (
        torch.ones_like(outside) if ignore is None else 1 - _as_weights("ignore", ignore, positive)
    )
    shares = background_share(*((positive * mask).sum((2, 3)) for mask in (outside * valid, valid)))
    return shares.where((outside * valid).sum((2, 3)) > 0, torch.nan)


def _as_weights(name: str, mask: Tensor, maps: Tensor) -> Tensor:
    expected = (len(maps), *maps.shape[2:])
    if mask.ndim == 4 and mask.shape[1] == 1:
        mask = mask[:, 0]
    if mask.shape != expected:
        raise SetupError(
            f"{name} has shape {tuple(mask.shape)}, but the attributions need {expected}: one "
            "mask an object, at the size of the maps."
        )
    if mask.dtype != torch.bool and not ((mask >= 0) & (mask <= 1)).all():
        raise SetupError(
            f"{name} has values outside [0, 1]. Pass a yes/no mask, such as `labels != label`."
        )
    return mask.to(maps)[:, None]


def _context_score_update(
    attributions: Tensor, background: Tensor, ignore: Tensor | None
) -> Tensor:
    """objects × concepts × 2: the ``mean_terms`` of equation 8."""
    shares = object_context(attributions, background, ignore)
    if not attributions.isfinite().all():
        raise SetupError("attributions has NaN or infinite values. Leave those objects out.")
    return mean_terms(shares if shares.ndim == 2 else shares[:, None])


def context_score(
    attributions: Tensor,
    background: Tensor,
    ignore: Tensor | None = None,
    per_concept: bool = False,
) -> Tensor:
    """Equation 8: the mean share of positive attribution that lies on the background.

    ``C_i = mean over objects of Σ a⁺ · background / Σ a⁺``. A map with no positive attribution
    is left out of the mean; with none left the result is NaN.

    Args:
        attributions: objects × concepts × height × width, or objects × height × width.
        background: objects × height × width; 1 outside the object and 0 on it.
        ignore: like ``background``; 1 on pixels that are neither.
        per_concept: give one score a concept instead of the mean over all maps.

    Example:
        >>> heatmaps = torch.tensor([[[[3.0, 1.0], [-5.0, 0.0]]]])
        >>> context_score(heatmaps, torch.tensor([[[0, 1], [1, 1]]]))
        tensor(0.2500)
    """
    totals = _context_score_update(attributions, background, ignore).sum(0)
    return mean_compute(totals if per_concept and attributions.ndim == 4 else totals.sum(0))


def relevance_share(relevance: Tensor) -> Tensor:
    """Each row of objects × concepts scaled to an absolute sum of one; NaN if it is all zero."""
    return relevance / relevance.abs().sum(-1, keepdim=True)


def layer_context(share: Tensor, context: Tensor) -> Tensor:
    """One score for a layer: its concepts' context scores, weighted by positive relevance.

    Example:
        >>> layer_context(torch.tensor([0.75, 0.25, 0.0]), torch.tensor([0.0, 1.0, torch.nan]))
        tensor(0.2500)
    """
    defined = ~context.isnan()
    weights = share.clamp(min=0).where(defined, 0)
    return (weights * context.where(defined, 0)).sum(-1) / weights.sum(-1)
