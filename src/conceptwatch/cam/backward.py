"""The two cheap maps: each takes one backward pass for a whole batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..isolation import isolated
from ..relevance.graph import Graph
from ..relevance.recipe import Recipe, Rule, RuleName
from .activations import unit_range
from .inputs import CamBatch
from .levels import RecordedLevels

#: The classes to map. None stands for all together.
Labels = Sequence[int | None]


def grad_cams(batch: CamBatch, labels: Sequence[Labels]) -> list[list[Tensor]]:
    """Each level's maps weighted by their mean gradient, and the levels added."""

    def maps(graph: Graph, starts: dict[int, Tensor], total: Tensor) -> None:
        levels = _record_of(batch)
        for node, gradient in graph.backward(starts, levels.maps):
            weights = levels.as_maps(node, gradient).mean((3, 4))
            weighted = torch.einsum("rnc,nchw->rnhw", weights, levels.maps[node]).relu_()
            total += batch.frame.upsampled(weighted.flatten(0, 1)).view_as(total)

    return _propagated(batch, labels, "gradient", maps)


def lrp_heatmaps(batch: CamBatch, labels: Sequence[Labels]) -> list[list[Tensor]]:
    """The whole L-CRP explanation under z⁺."""

    def maps(graph: Graph, starts: dict[int, Tensor], total: Tensor) -> None:
        for _, relevance in graph.backward(starts, [graph.image]):
            total += relevance.sum(2)

    return _propagated(batch, labels, "zplus", maps)


def _record_of(batch: CamBatch) -> RecordedLevels:
    assert isinstance(batch.levels, RecordedLevels), "the batch must be made with needs_record"
    return batch.levels


def _propagated(
    batch: CamBatch,
    labels: Sequence[Labels],
    rule: RuleName,
    add_maps: Callable[[Graph, dict[int, Tensor], Tensor], None],
) -> list[list[Tensor]]:
    """Each image's maps, one for each of its labels. They start at all that is predicted of it."""

    def start(image: int, label: int | None) -> Tensor:
        prediction, task = batch.predictions[image], batch.model.task
        if rule == "gradient":
            return task.gradient_start(prediction, label, batch.has_probabilities)
        mask = task.predicted_mask(prediction, label, batch.has_probabilities)
        # Relevance starts as a box's own score (equation 7 of L-CRP).
        return mask * prediction.scores if prediction.holds_probabilities else mask

    def run(rows: slice) -> Tensor:
        entries = (
            (row, image, ..., start(image, label))
            for image, own in enumerate(labels)
            for row, label in enumerate(own[rows])
        )
        count = rows.stop - rows.start
        total = batch.blank_map.repeat(count, len(labels), 1, 1)
        add_maps(graph, graph.starts(count, entries), total)
        return unit_range(total)

    with isolated(batch.model.device, exact=rule != "zplus"):
        record = _record_of(batch)
        graph = Graph(record.outputs, record.image, Recipe(Rule(rule)))
        found = [row for part in graph.batch_size.map(run, max(map(len, labels))) for row in part]
    return [[row[image] for row in found[: len(own)]] for image, own in enumerate(labels)]
