"""The attributions by which the paper ranks a layer's concepts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, get_args

import torch
from torch import Tensor

from ..batching import to_host
from ..errors import SetupError
from ..isolation import isolated
from ..relevance.explainer import Method
from ..relevance.layers import Layer
from ..relevance.recipe import Rule, RuleName
from ..relevance.trace import Trace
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
    ranking: Ranking | Rule, trace: Trace, matches: Sequence[Match], seeds: Sequence[int]
) -> dict[str, Tensor]:
    """objects × channels on the host, for each layer. ``seeds`` has one for each object.

    ``trace`` was made under ``method_for(ranking)``.
    """
    layers = trace.attribution.layers
    if ranking == "random":
        found = {name: torch.empty(len(matches), each.channels) for name, each in layers.items()}
        for place, seed in enumerate(seeds):
            chance = torch.Generator().manual_seed(seed % 2**63)
            for table in found.values():
                table[place].uniform_(generator=chance)
        return found
    if ranking in ("max_activation", "mean_activation"):
        with isolated(trace.like.device):
            tables = to_host([_activations(ranking, trace, layer) for layer in layers.values()])
        tables = [table[[match.image for match in matches]] for table in tables]
    else:
        tables = to_host(list(trace.relevance(matches).values()))
    return dict(zip(layers, tables, strict=True))


def _activations(ranking: Ranking | Rule, trace: Trace, layer: Layer) -> Tensor:
    """images × channels."""
    nodes = {node.index: node for node in ancestry(*trace.outputs)}
    maps = [layer.arranged(n, nodes[n].tensor[None])[0].flatten(2) for n in layer.axes]
    positive = torch.cat(maps, 2).clamp_(min=0)
    return positive.amax(2) if ranking == "max_activation" else positive.mean(2)
