"""The plain derivative of one operation. It is the gradient rule, and no part of LRP."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from ...tracing.tape import Node
from ..recipe import Recipe
from .step import Step


class Derivative(Step):
    """Autograd's backward pass through the operation, at the recorded input."""

    def __init__(self, node: Node, recipe: Recipe) -> None:
        sources = node.inputs
        super().__init__(sources)
        self.selective = len(sources) > 1
        self._function = node.bind(sources, recipe.copy_of)
        self._inputs = [
            source.tensor.to(torch.promote_types(source.like.dtype, torch.float32)).detach()
            for source in sources
        ]

    @cached_property
    def _output(self) -> Tensor:
        with torch.enable_grad():
            return self._function(*(tensor.requires_grad_() for tensor in self._inputs))

    @cached_property
    def _transposed(self) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The backward pass is linear, so its own backward pass is the transpose that we need."""
        with torch.enable_grad():
            blank = torch.zeros_like(self._output, requires_grad=True)
            return blank, torch.autograd.grad(self._output, self._inputs, blank, create_graph=True)

    def backward(self, relevance: Tensor) -> list[Tensor]:
        if not self._output.requires_grad:
            return [relevance.new_zeros(len(relevance), *shape) for shape in self.source_shapes]
        batch = [
            torch.autograd.grad(
                self._output, self._inputs, row, retain_graph=True, materialize_grads=True
            )
            for row in relevance
        ]
        return [torch.stack(gradients) for gradients in zip(*batch, strict=True)]

    def jvp(self, shares: list[Tensor]) -> Tensor:
        blank, gradients = self._transposed
        return torch.stack(
            [
                torch.autograd.grad(gradients, blank, row, retain_graph=True)[0]
                for row in zip(*shares, strict=True)
            ]
        )
