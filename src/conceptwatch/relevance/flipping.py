"""Objects' class logits with some of a layer's concepts set to zero (section 4.1.1)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..batching import BatchSize, on_device, to_host
from ..model import FrozenModel
from ..tasks import Match
from ..tracing.tape import Node, ancestry
from .outputs import after_last_weights
from .replay import Replay
from .rows import Rows
from .rules.elementwise import SQUASHING
from .rules.products import is_probability
from .trace import Trace


@dataclass(frozen=True)
class Logit:
    """An object's logit is the mean of ``node`` at some ``places``, with these weights."""

    node: Node
    places: tuple[Tensor, ...]
    weights: Tensor

    def read(self, batch: Tensor) -> Tensor:
        """(rows, *node's shape) → one value a row."""
        return self.weights @ batch.movedim(0, -1)[self.places]


class Flipper:
    """The logit is a box's own, or the mean over the pixels that were predicted before the flip.

    Attributes:
        logits: each object's, with nothing flipped.
    """

    def __init__(self, model: FrozenModel, trace: Trace, matches: Sequence[Match]) -> None:
        self._model, self._layers, self._matches = model, trace.attribution.layers, matches
        self._batch_size = BatchSize((trace.attribution.graph.batch_size.size + 1) // 2)
        self._found = model.call(partial(class_logits, trace, matches))
        self._replay = Replay(list(dict.fromkeys(each.node for each in self._found)))
        self.logits = torch.cat([trace.like, *(e.read(e.node.tensor[None]) for e in self._found)])

    def flipped(self, layer: str, objects: Sequence[int], kept: Tensor) -> Tensor:
        """One logit a variant. Each is for one of the objects, by its place in ``matches``.

        ``kept`` is variants × channels, and false for a flipped concept.
        """
        found, device = self._layers[layer], self.logits.device

        def run(rows: Rows, places: list[int]) -> dict[str, Tensor]:
            table = torch.ones(len(rows), found.images, found.channels, dtype=torch.bool)
            table[rows.index(table.device)] = kept[places]
            chosen = on_device(table, device)
            changes = {node: partial(found.select, node, chosen=chosen) for node in found.axes}
            outputs = dict(zip(self._replay.outputs, self._replay.run(changes), strict=True))
            own = {number: self._found[number] for number in sorted({objects[n] for n in places})}
            values = torch.stack([e.read(outputs[e.node]).expand(len(rows)) for e in own.values()])
            columns = [list(own).index(objects[place]) for place in places]
            return {layer: values[on_device([columns, rows.numbers], device).unbind()]}

        variants = Rows([self._matches[number] for number in objects])
        return self._model.call(partial(variants.map, run, self._batch_size))[layer]


def class_logits(trace: Trace, matches: Sequence[Match]) -> list[Logit]:
    """Where the scores are probabilities, the logits lie before their sigmoid or softmax."""
    graph, nodes = trace.attribution.graph, {node.index: node for node in ancestry(*trace.outputs)}
    squashing = {n.index for n in after_last_weights(*trace.outputs) if n.operation in SQUASHING}

    def options(match: Match) -> list[tuple[Node, Tensor]]:
        """Nodes with their weights. The first that has any is the logit."""
        starts = graph.starts(1, [(0, match.image, match.index, match.start)])
        output, prediction = trace.outputs[match.image], trace.predictions[match.image]
        reached = []
        if prediction.holds_probabilities or is_probability(output):
            reached = [(nodes[n].first, r[0].abs()) for n, r in graph.backward(starts, squashing)]
            # FCOS has a second sigmoid, for centreness, which is smaller and comes later.
            reached.sort(key=lambda pair: (-pair[1].numel(), pair[0].index))
        return reached + [(nodes[index], start[0]) for index, start in starts.items()]

    def logit(match: Match, counts: Tensor) -> Logit:
        first = int((counts > 0).byte().argmax())
        node, weights = options(match)[first]
        own, places = weights.flatten().topk(int(counts[first]), sorted=False)
        return Logit(node, torch.unravel_index(places, weights.shape), own / own.sum())

    # The weights are made twice, since all objects' would fill the memory until they are counted.
    counts = [torch.stack([w.count_nonzero() for _, w in options(match)]) for match in matches]
    return list(map(logit, matches, to_host(counts)))
