"""Sums, averages and interpolation: operations that mix values with non-negative weights.

Under z⁺ the contributions that have the sign of the result share its relevance. That is
equation A.4 wherever the result is positive, and the limit γ → ∞ of equation A.3 everywhere.
A negative value can be evidence too, and plain A.4 would lose its relevance.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...batching import on_device
from ...tracing.tape import BATCH_NORMS, Node, value_of, varies
from ..recipe import Recipe, Rule
from .elementwise import Scaled, times
from .maps import LinearMap, Operation, channels_last
from .normalising import normalise
from .proportional import Proportional, Split, Term, by_sign, positive_split, split, total
from .registry import rule_for
from .step import Step, as_divisor


def mixture(term: Term, rule: Rule) -> list[Split]:
    """The splits of one term."""
    if rule.name == "epsilon":
        return [split([term], None, rule.epsilon)]
    if rule.name == "zplus" and not term.is_signed:
        return [positive_split([term])]

    def favouring(agreeing: Tensor) -> tuple[list[Term], Tensor]:
        values = agreeing if rule.name == "zplus" else term.values + rule.gamma * agreeing
        counted = [replace(term, values=values)]
        return counted, total(counted)

    up, down = favouring(term.values.clamp(min=0)), favouring(term.values.clamp(max=0))
    return by_sign(*up, *down, 0.0 if rule.name == "zplus" else rule.epsilon)


def mix(node: Node, source: Node, linear: LinearMap, rule: Rule) -> Step:
    values, raw, is_signed = source.tensor, node.raw, not source.non_negative

    def splits() -> list[Split]:
        if raw:
            return [positive_split([Term(torch.ones_like(values), linear)])]
        return mixture(Term(channels_last(values[None])[0], linear, 0, is_signed), rule)

    return Proportional([source], splits)


@rule_for("mean", "sum", "cumsum", "col2im", "grid_sampler_2d", "cudnn_grid_sampler")
@rule_for("torchvision::roi_align", "torchvision::ps_roi_align")
def average(node: Node, recipe: Recipe) -> Step:
    """For an operation that is linear in its first argument, with non-negative weights."""
    source = node.first
    if not varies(source):
        return Scaled(node, [])
    return mix(
        node, source, Operation(node.bind([source], recipe.copy_of), source.shape), recipe.rule
    )


@rule_for(*(f"avg_pool{n}d" for n in "23"), *(f"_adaptive_avg_pool{n}d" for n in "23"))
@rule_for("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")
@rule_for("_upsample_bilinear2d_aa")
def _resample(node: Node, recipe: Recipe) -> Step:
    source = node.first
    linear = Operation(node.bind([source], recipe.copy_of), source.shape, batched=True)
    return mix(node, source, linear, recipe.rule)


@rule_for("upsample_bicubic2d", "_upsample_bicubic2d_aa")
def _resample_bicubic(node: Node, recipe: Recipe) -> Step:
    """Bilinear weights stand in for the cubic ones, whose negative lobes would give signed maps."""
    assert node.signature is not None
    bilinear = getattr(torch.ops.aten, node.operation.replace("bicubic", "bilinear")).default
    node = replace(node, signature=replace(node.signature, function=bilinear))
    return _resample(node, recipe)


@rule_for("add", "sub", "rsub")
def _sum(node: Node, recipe: Recipe) -> Step:
    alpha = node.arguments.get("alpha", 1)
    signs = {"add": (1, alpha), "sub": (1, -alpha), "rsub": (-alpha, 1)}[node.operation]
    operands = zip((node.arguments["self"], node.arguments["other"]), signs, strict=True)
    sources, weights, bias = [], [], None
    for operand, sign in operands:
        if varies(operand):
            sources.append(operand)
            weights.append(sign)
        else:
            like = node.like
            bias = sign * on_device(
                torch.as_tensor(value_of(operand), dtype=like.dtype), like.device
            )
    rule = recipe.rule
    if rule.sums == "norm" and bias is None:
        rule = replace(rule, name="epsilon")
    return _summation(node, sources, weights, bias, rule)


def batch_norm_terms(node: Node) -> tuple[Tensor, Tensor] | None:
    """Scale and shift for each channel, unless the statistics come from the image itself."""
    if node.operation not in BATCH_NORMS or node.arguments.get("training"):
        return None
    given = {name: value_of(each) for name, each in node.arguments.items() if name != "input"}
    scale = torch.rsqrt(given["running_var"] + given.get("eps", given.get("epsilon")))
    if given["weight"] is not None:
        scale = scale * given["weight"]
    shift = -given["running_mean"] * scale
    return scale, shift if given["bias"] is None else shift + given["bias"]


@rule_for(*BATCH_NORMS)
def _batch_norm(node: Node, recipe: Recipe) -> Step:
    """A batch norm that follows no layer it could be folded into."""
    terms = batch_norm_terms(node)
    if terms is None:
        return normalise(node, recipe)
    scale, shift = (term.view(-1, *[1] * (len(node.shape) - 2)) for term in terms)
    return _summation(node, [node.first], [scale], shift, recipe.rule)


def _summation(
    node: Node,
    sources: list[Node],
    weights: Sequence[Tensor | float],
    bias: Tensor | None,
    rule: Rule,
) -> Step:
    if node.raw:
        # Normalising the image must not move or absorb relevance, not even by its own mean.
        whole = [source for source in sources if source.shape == node.shape] or sources
        return Scaled(node, whole, lambda: [1 / len(whole)] * len(whole))
    operands = [source.tensor for source in sources]
    return Scaled(node, sources, partial(_shares, operands, weights, bias, rule))


def _shares(
    operands: Sequence[Tensor],
    weights: Sequence[Tensor | float],
    bias: Tensor | None,
    rule: Rule,
) -> list[Tensor]:
    """Each operand's share of a sum of two terms, of which one can be the bias."""
    terms = list(map(times, weights, operands)) + ([] if bias is None else [bias])
    result = terms[0] + terms[1]
    if rule.name == "zplus":
        # Where the signs differ, the larger term has a quotient over 1 and the other under 0.
        shares = [(term / result).clamp_(0, 1).nan_to_num_(0) for term in terms[: len(operands)]]
    else:
        if rule.name == "gamma":
            agreeing = [torch.where(result > 0, t.clamp(min=0), t.clamp(max=0)) for t in terms]
            terms = [term + rule.gamma * own for term, own in zip(terms, agreeing, strict=True)]
            result = terms[0] + terms[1]
        divisor = as_divisor(result, rule.epsilon)
        shares = [term / divisor for term in terms[: len(operands)]]
    return [channels_last(share[None]) for share in shares]
