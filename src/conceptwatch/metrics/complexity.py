"""Concept complexity as a Metric."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..errors import require_counts
from ..functional.complexity import FIGURES, _complexity_compute, _complexity_update
from .base import ClassMetric, check_concepts


class ConceptComplexity(ClassMetric):
    """How much there is to read in concept explanations (L-CRP, appendix A.4).

    As input to ``forward`` and ``update`` it takes:

    - ``attributions``: objects × concepts, such as one layer of an ``Explanation``'s relevance.
    - ``labels``: each object's class.

    The output is a dict of scalars, or of one value a class. ``variation`` is a concept's standard
    deviation within a class, NaN under two objects. ``share`` is the share of the concepts that
    holds 80 % of an object's attribution.

    Args:
        num_concepts: the layer's channels.
        num_classes: one more than the highest label.
        figure: give only this entry of the dict, which ``self.log`` then accepts.
        per_class: give a value for each class.
        kwargs: further arguments of ``torchmetrics.Metric``.

    Example:
        >>> import torch
        >>> metric = ConceptComplexity(num_concepts=2, num_classes=1)
        >>> metric(torch.tensor([[9.0, 1], [1, 1]]), torch.tensor([0, 0]))
        {'variation': tensor(0.2828), 'share': tensor(0.7500)}
    """

    higher_is_better = False
    plot_lower_bound = 0.0

    def __init__(
        self,
        num_concepts: int,
        num_classes: int,
        figure: str | None = None,
        *,
        per_class: bool = False,
        **kwargs: Any,
    ) -> None:
        require_counts(num_concepts=num_concepts)
        shape = (2 + 2 * num_concepts,)
        super().__init__(shape, num_classes, per_class, FIGURES, figure, **kwargs)
        self.num_concepts = num_concepts

    def update(self, attributions: Tensor, labels: Tensor) -> None:
        """Add objects."""
        terms = _complexity_update(attributions, labels)
        check_concepts(attributions.shape[1], self.num_concepts)
        self._add(terms, labels)

    def _summed(self) -> Tensor:
        """The variation is taken within each class, so the classes stay apart."""
        return self.totals

    def _from_totals(self, totals: Tensor) -> dict[str, Tensor]:
        return _complexity_compute(totals, self.per_class)
