"""Equations 1 and 2: relevance is shared in proportion to what each input contributed.

The rules of appendix A.1 differ only in how they count a contribution.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import torch
from torch import Tensor

from ...tracing.tape import Node
from .maps import LinearMap
from .step import Step, inverse


@dataclass(frozen=True)
class Term:
    """The contributions ``z_ij = values_i · map_ij`` of one source."""

    values: Tensor
    map: LinearMap
    source: int = 0


@dataclass(frozen=True)
class Split:
    """Terms that share one denominator. ``gain`` is its inverse, 0 where the split is not used."""

    terms: Sequence[Term]
    gain: Tensor


def total(terms: Sequence[Term], bias: Tensor | None = None) -> Tensor:
    """``z_j``, with one row."""
    summed = reduce(torch.add, (term.map.apply(term.values[None]) for term in terms))
    return summed if bias is None else summed + bias


def split(terms: Sequence[Term], bias: Tensor | None = None, epsilon: float = 0.0) -> Split:
    return Split(terms, inverse(total(terms, bias), epsilon))


def by_sign(
    upward: Sequence[Term], up: Tensor, downward: Sequence[Term], down: Tensor, epsilon: float
) -> list[Split]:
    """One split for positive results and one for the rest. ``up + down`` has the result's sign."""
    is_positive = up + down > 0
    return [
        Split(upward, inverse(up, epsilon).mul_(is_positive)),
        Split(downward, inverse(down, epsilon).mul_(~is_positive)),
    ]


class Proportional(Step):
    """Denominators are computed on first use, and then shared by all objects of the image.

    The terms' maps must return new tensors, which are then changed in place.
    """

    def __init__(self, sources: Sequence[Node], splits: Callable[[], Sequence[Split]]) -> None:
        super().__init__(sources)
        self._make_splits: Callable[[], Sequence[Split]] | None = splits

    @cached_property
    def _splits(self) -> Sequence[Split]:
        assert self._make_splits is not None
        splits, self._make_splits = self._make_splits(), None
        return splits

    def backward(self, relevance: Tensor) -> list[Tensor]:
        parts: list[list[Tensor]] = [[] for _ in self.sources]
        for each in self._splits:
            per_unit = each.gain * relevance
            for term in each.terms:
                parts[term.source].append(term.map.transpose(per_unit).mul_(term.values))
        return [reduce(Tensor.add_, part) for part in parts]

    def jvp(self, shares: list[Tensor]) -> Tensor:
        parts = []
        for each in self._splits:
            terms = (term.map.apply(term.values * shares[term.source]) for term in each.terms)
            parts.append(reduce(Tensor.add_, terms).mul_(each.gain))
        return reduce(Tensor.add_, parts)
