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


def inverse(denominator: Tensor, epsilon: float = 0.0) -> Tensor:
    """1 / (z + ε·sign z), and 0 where nothing contributed, so that a blank map stays blank."""
    if epsilon:
        denominator = torch.where(denominator < 0, denominator - epsilon, denominator + epsilon)
    # The bound leaves room to multiply by relevance without overflow.
    largest = torch.finfo(denominator.dtype).max ** 0.75
    return torch.hardshrink(denominator, 1 / largest).reciprocal_().nan_to_num_(torch.nan, 0.0, 0.0)
