"""The modules on the way to the class scores, and the names by which ``layers=`` knows them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import nn

from ..model import FrozenModel
from ..tasks import Batch
from ..tracing.tape import BATCH_NORMS, LAYER, Node, ancestry
from .graph import Graph
from .layers import Layer, channel_axis, last_weighted
from .recipe import Recipe, Rule
from .recording import Recording, survey
from .replay import value_sources
from .splitting import is_ragged

_BY_CHANNEL = frozenset(
    {LAYER, *BATCH_NORMS, "native_group_norm", "relu", "leaky_relu", "silu", "gelu", "hardswish"}
    | {"hardtanh", "max_pool2d_with_indices", "upsample_nearest2d", "upsample_bilinear2d"}
)


def feeding(node: Node) -> list[Node]:
    """Its inputs without the proposals, which only say where to look."""
    return [source for source in value_sources(node) if not source.discrete]


def output_names(modules: Mapping[str, nn.Module], recording: Recording[Any]) -> dict[Node, str]:
    """Each node that a module returns, by the outermost module that made it and nothing else."""
    names: dict[Node, str] = {}
    for name, number, made in recording.makers:
        calls = recording.calls[name]
        has_weights = next(modules[name].parameters(), None) is not None
        stem = name if has_weights or len(calls) == 1 else f"{name}#{number}"
        for key, node in made.items() if name else ():
            if len(calls[number - 1]) == 1:
                names[node] = stem
            else:
                names.setdefault(node, f"{stem}:{key}")
    return names


def hidden_layers(model: FrozenModel, one: Batch, most: int) -> dict[str, int]:
    """Modules across the depth that return one tensor of concepts, each with its channel axis.

    Of a convolution, its norm and its activation, only the last is among them. Of a sum or a
    gated product, the result is.
    """
    recording = survey(model, one)
    output = recording.recorder.node_of(recording.output[0].scores)
    graph = model.call(lambda: Graph([output], recording.recorder.image, Recipe(Rule("gradient"))))
    path, reachable = ancestry(output, sources=feeding), graph.reachable()
    heads = last_weighted(path, graph.weighted & reachable)
    # A small network may have nothing before its heads.
    hidden = [n for n in ancestry(*heads, sources=feeding) if n not in heads and not n.raw] or heads
    single = {k: own for k, own in recording.calls.items() if all(len(call) == 1 for call in own)}
    names = {
        node: name
        for node, name in output_names(model.modules, recording).items()
        if name in single
    }
    readers = Counter(source for node in path for source in node.inputs)
    passed_on = {
        source
        for node in path
        if node.operation in ("add", "mul") or (node in names and node.operation in _BY_CHANNEL)
        for source in node.inputs
        if readers[source] == 1
    }
    found = {
        names[node]: channel_axis(node)
        for node in hidden
        if node in names and node not in passed_on and node.index in reachable
        if len({Layer.of(n).channels for call in single[names[node]] for n in call.values()}) == 1
        if not is_ragged(node)
    }
    chosen = list(found)
    return {
        k: found[k]
        for k in dict.fromkeys(chosen[len(chosen) * n // most] for n in range(most * bool(chosen)))
    }
