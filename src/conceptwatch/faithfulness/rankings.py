"""The attributions by which the paper ranks a layer's concepts."""

from __future__ import annotations

from typing import Literal, get_args

import torch
from torch import Tensor

from ..errors import SetupError
from ..isolation import isolated
from ..relevance.explainer import Method, Trace
from ..relevance.recipe import Rule, RuleName
from ..tasks import Match
from ..tracing.tape import ancestry

Ranking = Literal[
    "zplus", "gamma", "epsilon", "gradient", "max_activation", "mean_activation", "random"
]


def method_for(ranking: Ranking | Rule) -> Method:
    """Rankings that use no relevance take the gradient's graph, which needs no rules."""
    if not isinstance(ranking, Rule) and ranking not in get_args(Ranking):
        raise SetupError(f"Unknown ranking {ranking!r}. Choose one of {get_args(Ranking)}.")
    is_rule = isinstance(ranking, Rule) or ranking in get_args(RuleName)
    return Method.of(ranking if is_rule else "gradient")  # type: ignore[arg-type]


def attributions(
    ranking: Ranking | Rule, trace: Trace, match: Match, chance: torch.Generator
) -> dict[str, Tensor]:
    """One value a channel for each layer. ``trace`` was made under ``method_for(ranking)``."""
    layers = trace.attribution.layers
    if ranking == "random":
        return {
            name: torch.rand(layer.channels, generator=chance).to(trace.like)
            for name, layer in layers.items()
        }
    if ranking not in ("max_activation", "mean_activation"):
        return trace.relevance(match)
    nodes = {node.index: node for node in ancestry(trace.output)}
    found = {}
    for name, layer in layers.items():
        with isolated(trace.like.device):
            maps = [
                nodes[n].tensor.movedim(axis, -1).reshape(-1, layer.channels)
                for n, axis in layer.axes.items()
            ]
        positive = torch.cat(maps).clamp(min=0)
        found[name] = positive.amax(0) if ranking == "max_activation" else positive.mean(0)
    return found
