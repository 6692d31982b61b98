"""Activations and the like: each value keeps its relevance."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, reduce

import torch
from torch import Tensor

from ...tracing.tape import LAYER, Node, varies
from ..recipe import Recipe
from .registry import rule_for
from .step import Step, broadcast_batch, sum_batch_to

Factors = Sequence[Tensor | float]
SQUASHING = frozenset({"sigmoid", "_softmax", "_safe_softmax"})


class Scaled(Step):
    """Each source gets the relevance times its factor, element by element. The default is 1."""

    def __init__(
        self, node: Node, sources: Sequence[Node], factors: Callable[[], Factors] | None = None
    ) -> None:
        super().__init__(sources)
        self._shape = node.shape
        self._make_factors = factors

    @cached_property
    def _factors(self) -> Factors:
        factors = self._make_factors() if self._make_factors else [1.0] * len(self.sources)
        self._make_factors = None
        return factors

    def backward(self, relevance: Tensor) -> list[Tensor]:
        pairs = zip(self._factors, self.source_shapes, strict=True)
        return [sum_batch_to(times(factor, relevance), shape) for factor, shape in pairs]

    def jvp(self, shares: list[Tensor]) -> Tensor:
        pairs = zip(self._factors, shares, strict=True)
        return reduce(torch.add, (times(f, broadcast_batch(s, self._shape)) for f, s in pairs))


def times(factor: Tensor | float, batch: Tensor) -> Tensor:
    return batch if not isinstance(factor, Tensor) and factor == 1 else factor * batch


@rule_for(LAYER, "clone", "_to_copy", "alias_copy", "native_dropout", "nan_to_num")
@rule_for("relu", "leaky_relu", "_prelu_kernel", "rrelu_with_noise", "elu", "celu", "threshold")
@rule_for("gelu", "silu", "mish", "hardswish", "hardtanh", "hardsigmoid", "softplus", "tanh")
@rule_for("hardshrink", "softshrink", "clamp", "clamp_min", "clamp_max", "log_sigmoid_forward")
@rule_for("neg", "abs", "pow", "sqrt", "rsqrt", "reciprocal", "exp", "log", "log1p", "erf", "logit")
@rule_for("_fused_rms_norm")
def pass_through(node: Node, recipe: Recipe) -> Step:
    """For an operation whose output has the shape of its first argument, and stands for it."""
    return Scaled(node, [node.first] if varies(node.first) else [])


@rule_for(*SQUASHING)
def _squash(node: Node, recipe: Recipe) -> Step:
    """A probability hands its relevance to its own logit."""
    return _rising(node, recipe, result_sign=1)


@rule_for("_log_softmax")
def _log_softmax(node: Node, recipe: Recipe) -> Step:
    return _rising(node, recipe, result_sign=-1)


def _rising(node: Node, recipe: Recipe, result_sign: int) -> Step:
    # The result rises with the logit whatever its sign, so evidence for it must stay positive.
    if node.raw or not recipe.rule.follows_sign:
        return pass_through(node, recipe)
    logits = node.first.tensor
    return Scaled(node, [node.first], lambda: [result_sign * sign_of(logits)])


def sign_of(values: Tensor) -> Tensor:
    """±1, with zero counted as positive."""
    return 1 - 2 * (values < 0).to(values.dtype)


@rule_for("copy")
def _copy(node: Node, recipe: Recipe) -> Step:
    source = node.arguments["src"]
    return Scaled(node, [source] if varies(source) else [])


@rule_for("fill", "zero")
def stop(node: Node, recipe: Recipe) -> Step:
    """For an operation whose result counts as a constant: it keeps what relevance it gets."""
    return Scaled(node, [])
