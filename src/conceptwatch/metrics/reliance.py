"""Context reliance as a Metric."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..errors import SetupError
from ..functional.reliance import SwapScores, _interval_compute, _reliance_compute, _reliance_update
from .base import ClassMetric


class ContextReliance(ClassMetric):
    """The share of its score that an object loses on foreign backgrounds, against the controls.

    It is ``1 − mean(foreign) / mean(control)``. As input to ``forward`` and ``update`` it takes
    one of these:

    - ``control``: the result of ``cw.swap_backgrounds``.
    - ``control`` and ``foreign``: scores in [0, 1], one an object or objects × donors, and
      optionally ``labels``, one an object.

    The output is a scalar, or one value a class. It is 0 for no loss, 1 for a total one, and NaN
    where nothing was swapped or the controls score nothing.

    Args:
        num_classes: one more than the highest label.
        per_class: give a value for each class.
        kwargs: further arguments of ``torchmetrics.Metric``.

    Example:
        >>> import torch
        >>> metric = ContextReliance()
        >>> metric.update(torch.full((40,), 0.8), torch.linspace(0.2, 0.6, 40))
        >>> metric.compute(), metric.interval().round(decimals=2)
        (tensor(0.5000), tensor([0.4500, 0.5700]))
    """

    higher_is_better = False
    plot_upper_bound = 1.0

    def __init__(
        self, *, num_classes: int | None = None, per_class: bool = False, **kwargs: Any
    ) -> None:
        super().__init__((3, 3), num_classes, per_class, **kwargs)

    def update(
        self,
        control: SwapScores | Tensor,
        foreign: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> None:
        """Add swaps."""
        if isinstance(control, SwapScores) and foreign is None and labels is None:
            foreign, labels = control.foreign, control.labels
            control = control.control
        if not isinstance(control, Tensor) or foreign is None:
            raise SetupError(
                "ContextReliance takes the result of cw.swap_backgrounds alone, or two tensors of "
                f"scores. Its first argument was {type(control).__name__}."
            )
        self._add(_reliance_update(control, foreign), labels)

    def interval(self, confidence: float = 0.95) -> Tensor:
        """The lower and upper bound, along the last axis. Call it on every process.

        It takes the objects as independent. ``cw.audit`` also allows for images that swaps share.
        """
        with self.sync_context():
            return _interval_compute(self._summed(), confidence)

    def _from_totals(self, totals: Tensor) -> Tensor:
        return _reliance_compute(totals)
