"""Background sensitivity as a Metric."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..errors import require_counts
from ..functional.sensitivity import _sensitivity_update
from ..functional.terms import mean_compute
from .base import ClassMetric, fit_concepts


class BackgroundSensitivity(ClassMetric):
    """How much concept relevance changes with the background: equation 9 of L-CRP.

    As input to ``forward`` and ``update`` it takes one layer of ``cw.perturb_backgrounds``:

    - ``relevance``: objects × concepts.
    - ``perturbed``: objects × perturbations × concepts.
    - ``labels``: each object's class. Needed only with ``per_class``.

    The output is a scalar in [0, 1]. ``per_class`` adds an axis of classes, and ``num_concepts``
    one of concepts after it. It is NaN where no concept had relevance.

    Args:
        num_concepts: give a value for each of this many concepts.
        num_classes: one more than the highest label.
        per_class: give a value for each class.
        kwargs: further arguments of ``torchmetrics.Metric``.

    Example:
        >>> import torch
        >>> BackgroundSensitivity()(torch.tensor([[4.0]]), torch.tensor([[[4.0], [1.0]]]))
        tensor(0.3750)
    """

    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    def __init__(
        self,
        num_concepts: int | None = None,
        *,
        num_classes: int | None = None,
        per_class: bool = False,
        **kwargs: Any,
    ) -> None:
        require_counts(num_concepts=num_concepts)
        shape = (2,) if num_concepts is None else (num_concepts, 2)
        super().__init__(shape, num_classes, per_class, **kwargs)
        self.num_concepts = num_concepts
        self._keep_apart()

    def update(self, relevance: Tensor, perturbed: Tensor, labels: Tensor | None = None) -> None:
        """Add objects."""
        terms = _sensitivity_update(relevance, perturbed)
        self._add(fit_concepts(terms, self.num_concepts), labels)

    def _from_totals(self, totals: Tensor) -> Tensor:
        return mean_compute(totals)
