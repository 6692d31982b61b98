"""The context score as a Metric."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..errors import SetupError, require_counts
from ..functional.context import _context_score_update, layer_context, relevance_share
from ..functional.terms import mean_compute, mean_terms
from ..relevance.explanation import Explanation
from .base import ClassMetric, fit_concepts


class ContextScore(ClassMetric):
    """The mean share of an explanation that lies on the background: equation 8 of L-CRP.

    As input to ``forward`` and ``update`` it takes one of these:

    - ``attributions``: the ``Explanation`` from ``cw.explain``. For each object, a layer counts as
      one map, in which each concept weighs as much as its positive relevance.
    - ``attributions`` (objects × height × width, or objects × concepts × height × width),
      ``background`` (objects × height × width, 1 outside the object), and optionally ``ignore``
      (like it) and ``labels`` (one an object). Every map counts alike.

    The output is a scalar in [0, 1]. ``per_class`` adds an axis of classes, and ``num_concepts``
    one of concepts after it. It is NaN where no map had positive attribution.

    Args:
        num_concepts: give a score for each of this many concepts.
        layer: the layer of an ``Explanation`` to score. By default the mean over all.
        num_classes: one more than the highest label.
        per_class: give a score for each class.
        kwargs: further arguments of ``torchmetrics.Metric``.

    Example:
        >>> import conceptwatch as cw
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 2, 1))
        >>> metric = cw.ContextScore(num_classes=2, per_class=True)
        >>> metric.update(cw.explain(model, torch.rand(2, 3, 8, 8), torch.randint(2, (2, 8, 8))))
        >>> metric.compute().shape
        torch.Size([2])
        >>> cw.ContextScore()(torch.tensor([[[3.0, 1.0]]]), torch.tensor([[[False, True]]]))
        tensor(0.2500)
    """

    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    def __init__(
        self,
        num_concepts: int | None = None,
        *,
        layer: str | None = None,
        num_classes: int | None = None,
        per_class: bool = False,
        **kwargs: Any,
    ) -> None:
        require_counts(num_concepts=num_concepts)
        shape = (2,) if num_concepts is None else (num_concepts, 2)
        super().__init__(shape, num_classes, per_class, **kwargs)
        self.num_concepts, self.layer = num_concepts, layer
        self._keep_apart(layer)

    def update(
        self,
        attributions: Explanation | Tensor,
        background: Tensor | None = None,
        ignore: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> None:
        """Add the objects of an ``Explanation``, or heatmaps with their masks."""
        is_alone = all(each is None for each in (background, ignore, labels))
        if isinstance(attributions, Explanation) and is_alone:
            terms, labels = mean_terms(self._scores(attributions)), attributions.labels
        elif isinstance(attributions, Tensor) and background is not None:
            terms = _context_score_update(attributions, background, ignore)
        else:
            raise SetupError(
                "ContextScore takes the result of cw.explain alone, or a tensor of heatmaps and "
                f"their background masks. Its first argument was {type(attributions).__name__}."
            )
        self._add(fit_concepts(terms, self.num_concepts), labels)

    def _scores(self, explanation: Explanation) -> Tensor:
        """objects × concepts, or objects × layers."""
        layers = explanation.layers if self.layer is None else [self.layer]
        if layers[0] not in explanation.layers or (self.num_concepts and len(layers) > 1):
            raise SetupError(f"Name one of the explained layers with layer=: {explanation.layers}.")
        if self.num_concepts:
            return explanation.context[layers[0]]
        shares = {name: relevance_share(explanation.relevance[name]) for name in layers}
        return torch.stack([layer_context(shares[k], explanation.context[k]) for k in layers], 1)

    def _from_totals(self, totals: Tensor) -> Tensor:
        return mean_compute(totals)
