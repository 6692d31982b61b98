"""The two cheap maps: each takes one backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from torch import Tensor

from ..model import FrozenModel
from ..relevance.graph import Graph
from ..relevance.layers import parse_layers
from ..relevance.outputs import gives_probabilities
from ..relevance.recipe import Recipe, Rule
from ..relevance.recording import record
from ..tasks import Batch
from .activations import Frame, unit_range


class Backward:
    """Both start at everything that the model predicts of a class."""

    def __init__(self, model: FrozenModel, one: Batch, layers: str | Sequence[str]) -> None:
        requests = parse_layers(layers, model.modules)
        recording = record(model, one, [m for r in requests for m in r.modules])
        self._task, self._prediction = model.task, recording.output
        self._size = one.annotations[0].size
        self._image = recording.recorder.image
        self._output = recording.recorder.node_of(recording.output.scores)
        self._probabilities = gives_probabilities(self._output)
        self._levels = {
            node.index: node.tensor[0]
            for request in requests
            for node in request.outputs(recording.calls)
            if len(node.shape) == 4
        }

    @cached_property
    def _gradient(self) -> Graph:
        return Graph(self._output, self._image, Recipe(Rule("gradient")))

    @cached_property
    def _zplus(self) -> Graph:
        return Graph(self._output, self._image, Recipe(Rule("zplus")))

    def _start(self, label: int | None) -> Tensor:
        return self._task.predicted_mask(self._prediction, label, self._probabilities)[None]

    def grad_cam(self, label: int | None, frame: Frame) -> Tensor:
        """Each level's maps weighted by their mean gradient, and the levels added."""
        start = self._start(label)
        total = start.new_zeros(self._size)
        for node, gradient in self._gradient.backward({self._output.index: start}, self._levels):
            weighted = gradient[0, 0].mean((1, 2), keepdim=True) * self._levels[node]
            total += frame.upsampled(weighted.sum(0, keepdim=True).relu())[0]
        return unit_range(total)

    def heatmap(self, label: int | None) -> Tensor:
        """The whole L-CRP explanation under z⁺."""
        start = self._start(label)
        if self._prediction.holds_probabilities:
            start = start * self._prediction.scores
        for _, relevance in self._zplus.backward({self._output.index: start}, [self._image.index]):
            return unit_range(relevance[0].sum(0))
        return start.new_zeros(self._size)
