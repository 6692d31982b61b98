"""The two cheap maps: each takes one backward pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor

from ..relevance.graph import Graph
from ..relevance.layers import parse_layers
from ..relevance.outputs import gives_probabilities
from ..relevance.recipe import Recipe, Rule, RuleName
from ..relevance.recording import record
from .activations import unit_range
from .inputs import CamInput


def grad_cams(image: CamInput, labels: Sequence[int | None]) -> list[Tensor]:
    """Each level's maps weighted by their mean gradient, and the levels added."""
    graph, starts, levels = _prepare(image, labels, "gradient")
    cams = []
    for start in starts:
        total = image.blank_map()
        for node, gradient in graph.backward({graph.scores: start[None]}, levels):
            weighted = gradient[0, 0].mean((1, 2), keepdim=True) * levels[node]
            total += image.activations.frame.upsampled(weighted.sum(0, keepdim=True).relu())[0]
        cams.append(unit_range(total))
    return cams


def lrp_heatmaps(image: CamInput, labels: Sequence[int | None]) -> list[Tensor]:
    """The whole L-CRP explanation under z⁺."""
    graph, starts, _ = _prepare(image, labels, "zplus")
    heatmaps = []
    for start in starts:
        found = dict(graph.backward({graph.scores: start[None]}, [graph.image]))
        heatmaps.append(unit_range(found[graph.image][0].sum(0)) if found else image.blank_map())
    return heatmaps


def _prepare(
    image: CamInput, labels: Sequence[int | None], rule: RuleName
) -> tuple[Graph, Iterator[Tensor], dict[int, Tensor]]:
    """The graph, each label's start at all that is predicted of it, and the maps by their node."""
    requests = parse_layers(image.layers, image.model.modules)
    recording = record(image.model, image.one, [m for r in requests for m in r.modules])
    prediction, task = recording.output, image.model.task
    output = recording.recorder.node_of(prediction.scores)
    nodes = [node for request in requests for node in request.outputs(recording.calls)]
    levels = {node.index: node.tensor[0] for node in nodes if len(node.shape) == 4}
    probabilities = gives_probabilities(output, task.probabilities)
    # Relevance starts as a box's own score (equation 7 of L-CRP), and a gradient as 1.
    weight = prediction.scores if rule == "zplus" and prediction.holds_probabilities else 1
    starts = (weight * task.predicted_mask(prediction, label, probabilities) for label in labels)
    return Graph(output, recording.recorder.image, Recipe(Rule(rule))), starts, levels
