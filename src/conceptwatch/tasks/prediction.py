"""A model's answer for one image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from ..batching import to_host
from ..isolation import full_precision


@dataclass(frozen=True)
class Prediction:
    """The model's answer for one image. Relevance starts at ``scores``.

    ``num_classes`` is None where the output does not tell.
    """

    scores: Tensor
    num_classes: int | None

    #: True where the scores are known to have passed a sigmoid or softmax.
    holds_probabilities: ClassVar[bool] = False

    @cached_property
    def winners(self) -> Tensor:
        """Where the scores' first axis is the classes: the highest at each place."""
        return self.scores.max(0)[1]

    @cached_property
    def log_total(self) -> Tensor:
        """Likewise, the log of the softmax's denominator, in at least float32."""
        return full_precision(self.scores).logsumexp(0)


def are_finite(predictions: Sequence[Prediction]) -> list[bool]:
    # The ends are NaN if any value is, and need no copy of the scores.
    ends = [torch.stack(e.scores.aminmax()) if e.scores.numel() else e.scores for e in predictions]
    return [bool(own.isfinite().all()) for own in to_host(ends)]
