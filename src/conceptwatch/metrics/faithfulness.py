"""Concept faithfulness as a Metric."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..functional.faithfulness import (
    FIGURES,
    Mode,
    _faithfulness_compute,
    _faithfulness_update,
    check_mode,
)
from .base import ClassMetric


class ConceptFaithfulness(ClassMetric):
    """How quickly a ranking of concepts takes the logit away, or brings it back (L-CRP, 4.1.1).

    As input to ``forward`` and ``update`` it takes one layer of ``cw.flip_curves``:

    - ``curves``: objects × points.
    - ``random``: optionally, the same objects' curves for a random ranking.
    - ``labels``: each object's class. Needed only with ``per_class``.

    The output is a dict of scalars, or of one value a class. ``area`` is in logits. ``normalised``
    is its share of what the whole layer adds, and ``margin`` is that less the random ranking's.
    Each has a standard error, such as ``margin_error``. What cannot be computed is NaN.

    Args:
        mode: ``"flipping"`` or ``"insertion"``.
        figure: give only this entry of the dict, which ``self.log`` then accepts.
        num_classes: one more than the highest label.
        per_class: give a value for each class.
        kwargs: further arguments of ``torchmetrics.Metric``.

    Example:
        >>> import torch
        >>> ConceptFaithfulness(figure="area")(torch.tensor([[4.0, 0, 0]]))
        tensor(3.)
    """

    higher_is_better = True

    def __init__(
        self,
        mode: Mode = "flipping",
        figure: str | None = None,
        *,
        num_classes: int | None = None,
        per_class: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__((4, 4), num_classes, per_class, FIGURES, figure, **kwargs)
        check_mode(mode)
        self.mode = mode
        self._keep_apart(mode)

    def update(
        self, curves: Tensor, random: Tensor | None = None, labels: Tensor | None = None
    ) -> None:
        """Add objects."""
        self._add(_faithfulness_update(curves, random, self.mode), labels)

    def _from_totals(self, totals: Tensor) -> dict[str, Tensor]:
        return _faithfulness_compute(totals)
