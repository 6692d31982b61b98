"""What every rule produces: a linear map of relevance, and its transpose."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from ...tracing.tape import Node


class Step(ABC):
    """How the relevance of one tensor is handed to the tensors that it was computed from.

    All arguments carry a leading batch axis: independent explanations of one forward pass.
    A step must not change its arguments, and keeps no nodes, so that the record can be freed.
    """

    #: Whether relevance often reaches only some sources, so that looking for zeros saves work.
    selective = False
    #: Whether ``backward`` is the same for every image.
    structural = False

    def __init__(self, sources: Sequence[Node]) -> None:
        self.sources = [source.index for source in sources]
        self.source_shapes = [source.shape for source in sources]

    @abstractmethod
    def backward(self, relevance: Tensor) -> list[Tensor]:
        """(batch, *output) → (batch, *source) for each source."""

    @abstractmethod
    def jvp(self, shares: list[Tensor]) -> Tensor:
        """The Jacobian-vector product: the transpose of ``backward``."""


def broadcast_batch(batch: Tensor, shape: Sequence[int]) -> Tensor:
    """(batch, *source) → (batch, *shape), broadcasting as the forward pass did."""
    missing = len(shape) + 1 - batch.ndim
    return batch[(slice(None), *[None] * missing)].expand(len(batch), *shape)


def sum_batch_to(batch: Tensor, shape: Sequence[int]) -> Tensor:
    """The transpose of ``broadcast_batch``."""
    missing = batch.ndim - 1 - len(shape)
    return batch.sum_to_size(len(batch), *[1] * missing, *shape).reshape(len(batch), *shape)


def as_divisor(total: Tensor, epsilon: float = 0.0, is_signed: bool = True) -> Tensor:
    """z + ε·sign z, in place. Infinite where nothing contributed, so that a blank map stays so."""
    if epsilon:
        total.add_(torch.full_like(total, epsilon).masked_fill_(total < 0, -epsilon))
    # The bound leaves room to divide relevance without overflow.
    least = torch.finfo(total.dtype).max ** -0.75
    if is_signed:
        return total.masked_fill_(total.abs() <= least, torch.inf)
    return torch.threshold_(total, least, torch.inf)
