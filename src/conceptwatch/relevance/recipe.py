"""Which rule to apply, and the weights that it needs, prepared once for many images."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar, get_args

import torch
from torch import Tensor, UntypedStorage

from ..errors import SetupError
from ..tracing.windows import Window

RuleName = Literal["zplus", "gamma", "epsilon", "gradient"]
Prepared = TypeVar("Prepared")


@dataclass(frozen=True)
class Rule:
    """A propagation rule of appendix A.1, with its settings.

    Args:
        name: ``"zplus"`` (A.4), ``"gamma"`` (A.3), ``"epsilon"`` (A.1) or ``"gradient"``.
        gamma: how much the γ rule favours contributions with the sign of the result.
        epsilon: added to the denominators of the ε, γ and Norm rules.
        sums: ``"same"`` treats a sum like any layer; ``"norm"`` is the paper's Norm rule.

    Example:
        >>> Rule("zplus").non_negative, Rule("zplus", sums="norm").non_negative
        (True, False)
    """

    name: RuleName = "zplus"
    gamma: float = 0.25
    epsilon: float = 1e-6
    sums: Literal["same", "norm"] = "same"

    def __post_init__(self) -> None:
        if self.name not in get_args(RuleName):
            raise SetupError(f"Unknown rule {self.name!r}. Choose one of {get_args(RuleName)}.")
        if self.sums not in ("same", "norm"):
            raise SetupError(f"sums must be 'same' or 'norm', not {self.sums!r}.")
        if not (self.gamma >= 0 and self.epsilon >= 0):
            raise SetupError(f"gamma and epsilon must be 0 or more, but the rule is {self}.")

    @property
    def non_negative(self) -> bool:
        """Whether every heatmap is non-negative, which makes the one-pass context score exact."""
        return self.name == "zplus" and self.sums == "same"

    @property
    def follows_sign(self) -> bool:
        """Whether a negative neuron hands positive relevance to what pushed it down."""
        return self.name in ("gamma", "epsilon")


#: It ranks concepts more faithfully than z⁺ does, whose heatmaps are cheaper and easier to read.
RANKING_RULE: RuleName = "epsilon"


class Recipe:
    """A rule together with the copies of one model's weights that it has needed so far."""

    def __init__(self, rule: Rule, parameter_memory: Collection[UntypedStorage] = ()) -> None:
        self.rule = rule
        self._parameter_memory = parameter_memory
        self._prepared: dict[Hashable, object] = {}
        self._scales, self._places = torch.zeros(0), dict[Tensor | None, int]()

    def expect(self, scales: Sequence[Tensor]) -> None:
        """Before a graph's weights are prepared: the scales that are folded into them."""
        joined = torch.cat(list(scales)) if scales else torch.zeros(0)
        if joined.shape != self._scales.shape or not torch.equal(joined, self._scales):
            self._prepared.clear()
        self._scales, self._places = joined, {scale: n for n, scale in enumerate(scales)}

    def prepared(
        self, purpose: Hashable, weight: Tensor, scale: Tensor | None, make: Callable[[], Prepared]
    ) -> Prepared:
        """``make()``, remembered if ``weight`` is a parameter and not computed in each pass."""
        memory = weight.untyped_storage()
        if memory not in self._parameter_memory:
            return make()
        key = (purpose, memory, Window.of(weight), None if scale is None else self._places[scale])
        if key not in self._prepared:
            self._prepared[key] = make()
        return self._prepared[key]  # type: ignore[return-value]

    def copy_of(self, tensor: Tensor) -> Tensor:
        """A copy that later training cannot change."""
        return self.prepared("copy", tensor, None, tensor.clone)
