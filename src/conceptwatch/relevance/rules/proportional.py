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
from .maps import Convolution, LinearMap
from .step import Step, as_divisor


@dataclass(frozen=True)
class Term:
    """The contributions ``z_ij = values_i · map_ij`` of one source.

    Unless ``is_signed``, the values are known to be 0 or more.
    """

    values: Tensor
    map: LinearMap
    source: int = 0
    is_signed: bool = True


@dataclass(frozen=True)
class Split:
    """Terms that share one ``divisor``, which is infinite where the split is not used."""

    terms: Sequence[Term]
    divisor: Tensor


def total(terms: Sequence[Term], bias: Tensor | None = None) -> Tensor:
    """``z_j`` as a new tensor, with one row."""
    first, *others = terms
    if bias is not None and isinstance(first.map, Convolution):
        summed = first.map.apply(first.values[None], bias.flatten())
    else:
        summed = first.map.apply(first.values[None])
        summed = summed if bias is None else summed.add_(bias)
    return reduce(Tensor.add_, (term.map.apply(term.values[None]) for term in others), summed)


def split(terms: Sequence[Term], bias: Tensor | None, epsilon: float) -> Split:
    return Split(terms, as_divisor(total(terms, bias), epsilon))


def positive_split(terms: Sequence[Term], bias: Tensor | None = None) -> Split:
    """For contributions that are all 0 or more."""
    return Split(terms, as_divisor(total(terms, bias), is_signed=False))


def by_sign(
    upward: Sequence[Term], up: Tensor, downward: Sequence[Term], down: Tensor, epsilon: float
) -> list[Split]:
    """One split for positive results and one for the rest. ``up + down`` has the result's sign."""
    is_positive = up + down > 0
    return [
        Split(upward, as_divisor(up, epsilon).masked_fill_(~is_positive, torch.inf)),
        Split(downward, as_divisor(down, epsilon).masked_fill_(is_positive, torch.inf)),
    ]


class Proportional(Step):
    """Denominators are computed on first use, and then shared by all objects.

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
            per_unit = relevance / each.divisor
            for term in each.terms:
                parts[term.source].append(term.map.transpose(per_unit).mul_(term.values))
        return [reduce(Tensor.add_, part) for part in parts]

    def jvp(self, shares: list[Tensor]) -> Tensor:
        parts = []
        for each in self._splits:
            terms = (term.map.apply(term.values * shares[term.source]) for term in each.terms)
            parts.append(reduce(Tensor.add_, terms).div_(each.divisor))
        return reduce(Tensor.add_, parts)
