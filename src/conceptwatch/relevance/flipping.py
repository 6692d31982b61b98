"""An object's class logit with some of a layer's concepts set to zero (section 4.1.1)."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from ..batching import BatchSize
from ..model import FrozenModel
from ..tasks import Match
from ..tracing.tape import Node
from .attribution import start_relevance
from .explainer import Trace
from .outputs import after_last_weights
from .replay import Replay
from .rules.elementwise import SQUASHING
from .rules.products import is_probability


class Flipper:
    """The logit is a box's own, or the mean over the pixels that were predicted before the flip."""

    def __init__(self, model: FrozenModel, trace: Trace, match: Match) -> None:
        self._model, self._layers = model, trace.attribution.layers
        self._batch_size = BatchSize((trace.attribution.graph.batch_size.size + 1) // 2)
        logits, weights = model.call(partial(_class_logit, trace, match))
        self._replay = Replay(logits)
        self._places = weights.nonzero(as_tuple=True)
        self._weights = weights[self._places] / weights.sum()
        self.logit = self._read(logits.tensor[None])[0]

    def logits(self, layer: str, kept: Tensor) -> Tensor:
        """One logit for each row of ``kept`` (variants × channels; false for a flipped concept)."""
        found, kept = self._layers[layer], kept.to(self.logit.device)

        def run(part: slice) -> Tensor:
            changes = {node: partial(found.select, node, chosen=kept[part]) for node in found.axes}
            return self._read(self._replay.run(changes)).expand(len(kept[part]))

        return self._model.call(lambda: torch.cat([*self._batch_size.map(run, len(kept))]))

    def _read(self, batch: Tensor) -> Tensor:
        return self._weights @ batch.movedim(0, -1)[self._places]


def _class_logit(trace: Trace, match: Match) -> tuple[Node, Tensor]:
    """The node that holds the object's logits, and the weight of each of its entries."""
    output = trace.output
    start = start_relevance([match], output.tensor)
    if trace.prediction.holds_probabilities or is_probability(output):
        squashing = {n.index: n for n in after_last_weights(output) if n.operation in SQUASHING}
        reached = trace.attribution.graph.backward({output.index: start}, squashing)
        weights = {index: batch[0].abs() for index, batch in reached if batch.any()}
        if weights:
            # FCOS has a second sigmoid, for centreness, which is smaller and comes later.
            index = max(weights, key=lambda index: (weights[index].numel(), -index))
            return squashing[index].first, weights[index]
    return output, start[0]
