"""Propagation through one recorded pass: relevance down to the images, and masks up from them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from types import EllipsisType

from torch import Tensor

from ..batching import BatchSize, values_at_once
from ..errors import NoRuleError
from ..tracing.tape import IMAGE, LAYER, VIEW, WRITE, Node, ancestry, varies
from .folding import Folding
from .recipe import Recipe
from .rules.elementwise import Scaled, stop
from .rules.gradient import gradient_step
from .rules.products import attends_to_constants
from .rules.registry import RULES, no_rule
from .rules.routing import View
from .rules.step import Step
from .rules.weighted import weighted_step

#: A row, an image, a place on the first axis of its scores, and what starts there.
Start = tuple[int, int, int | EllipsisType, Tensor]

_SAME_UNDER_ALL_RULES = frozenset({VIEW, WRITE, LAYER, "cat", "clone", "_to_copy", "copy"})


class Graph:
    """The steps between the class scores and the images. Nodes are named by their index.

    Tensors are (rows, *node's shape). Each row is an explanation of its own.
    """

    def __init__(self, outputs: Sequence[Node], image: Node, recipe: Recipe) -> None:
        """``outputs`` has each image's scores."""
        path = ancestry(*filter(varies, outputs))
        if not path or path[0].operation != IMAGE:
            raise NoRuleError(
                "The class scores were not computed from the image by PyTorch operations. If a "
                "module leaves PyTorch (NumPy, a hand-written kernel), give it a rule with "
                "cw.register_rule(ModuleClass, kind); or name the network itself with model=."
            )
        self.outputs, self.image = [node.index for node in outputs], image.index
        self.rule, self.like = recipe.rule, path[-1].like
        folding = Folding(path)
        recipe.expect([each.scale for each in folding.layers.values() if each.scale is not None])
        self.weighted = {node.index for node in folding.layers}
        self.folded_into = {node.index: end.index for node, end in folding.ends.items()}
        self.shapes = {node.index: node.shape for node in (*outputs, image) if varies(node)}
        self.steps: dict[int, Step] = {}
        for node in reversed(path[1:]):
            if node.index in self.shapes:
                step = self.steps[node.index] = _step_for(node, folding, recipe)
                self.shapes.update(zip(step.sources, step.source_shapes, strict=True))
        largest = max(map(math.prod, self.shapes.values()))
        self.batch_size = BatchSize(max(1, values_at_once(self.like.device) // largest))

    def starts(self, rows: int, entries: Iterable[Start]) -> dict[int, Tensor]:
        """For ``backward``. Scores that are parts of one tensor start in one tensor."""
        starts: dict[int, Tensor] = {}
        memories: dict[int, Tensor] = {}
        for row, image, index, values in entries:
            output = self.outputs[image]
            if isinstance(step := self.steps.get(output), View):
                [base] = step.sources
                if base not in memories:
                    memories[base] = self.like.new_zeros(rows, step.base.span)
                    starts[base] = step.base.read(memories[base])
                step.window.read(memories[base])[row][index] = values
            elif output in self.shapes:
                if output not in starts:
                    starts[output] = self.like.new_zeros(rows, *self.shapes[output])
                starts[output][row][index] = values
        return starts

    def backward(
        self, starts: Mapping[int, Tensor], wanted: Collection[int]
    ) -> Iterator[tuple[int, Tensor]]:
        """Equations 1 and 2: yields each wanted node that relevance reaches, and its relevance."""
        leads_to_wanted = set(wanted)
        for index, step in reversed(self.steps.items()):
            if not leads_to_wanted.isdisjoint(step.sources):
                leads_to_wanted.add(index)
        waiting, dense = dict(starts), set(starts)
        # What reaches a tensor through small views, such as one for each image, is added in place.
        memories: dict[int, Tensor] = {}
        for index in (*self.steps, self.image):
            relevance = waiting.pop(index, None)
            if index in memories:
                viewed = memories.pop(index)
                relevance = viewed if relevance is None else viewed.add_(relevance)
            if relevance is None or not relevance.numel():
                continue
            if index in wanted:
                yield index, relevance
            if index == self.image or leads_to_wanted.isdisjoint(self.steps[index].sources):
                continue
            step = self.steps[index]
            # A head may have got nothing, such as that of another pyramid level.
            if index in self.weighted and index not in dense and not relevance.any():
                continue
            if index in self.weighted or (index in dense and not step.selective):
                dense.update(step.sources)
            if isinstance(step, View) and not step.window.covers_memory:
                [base], span = step.sources, step.base.span
                if base not in memories:
                    memories[base] = step.base.read(relevance.new_zeros(len(relevance), span))
                step.window.add_to(step.base.spread(memories[base]), relevance)
                continue
            for source, part in zip(step.sources, step.backward(relevance), strict=True):
                if source in leads_to_wanted:
                    waiting[source] = waiting[source] + part if source in waiting else part

    def jvp(self, masks: Tensor, wanted: Collection[int]) -> Iterator[tuple[int, Tensor]]:
        """The transpose of ``backward``, from the images up to each wanted node.

        It yields, for every neuron, the share of its relevance that would land inside each mask.
        """
        readers = Counter(wanted)
        for index, step in self.steps.items():
            if index in readers:
                readers.update(step.sources)
        if self.image in wanted:
            yield self.image, masks
        shares = {self.image: masks}
        for index, step in reversed(self.steps.items()):
            if index not in readers:
                continue
            if isinstance(step, View) and readers[base := step.sources[0]] > 1:
                # Laid out as the model had it, once for all its views.
                shares[base] = step.base.read(step.base.spread(shares[base]))
            if step.sources and 0 not in self.shapes[index]:
                shares[index] = step.jvp([shares[source] for source in step.sources])
            else:
                shares[index] = masks.new_zeros(len(masks), *self.shapes[index])
            if index in wanted:
                yield index, shares[index]
            for used in (*step.sources, *([index] if index in wanted else [])):
                readers[used] -= 1
                if not readers[used]:
                    del shares[used]

    def reachable(self) -> set[int]:
        """The nodes that relevance can reach on some image.

        This leaves out a branch that is joined to the class scores only to be sliced off again.
        """
        # One image shows the way. A scalar stands for all of a tensor.
        first = next(index for index in self.outputs if index in self.shapes)
        whole = self.like.new_ones(())
        reached = {first: whole}
        for index, step in self.steps.items():
            if index not in reached:
                continue
            where, reached[index] = reached[index], whole
            parts, is_view = [whole] * len(step.sources), isinstance(step, View)
            is_split = self._leads_to_join(index) if is_view else step.structural and where.ndim
            if is_split and 0 not in self.shapes[index]:
                parts = step.backward(where.expand(1, *self.shapes[index]))
            for source, part in zip(step.sources, parts, strict=True):
                if is_view or not part.numel() or part.ndim == 0 or part.any():
                    is_whole = part.ndim == 0 or reached.get(source) is whole
                    reached[source] = whole if is_whole else reached.get(source, 0) + part
        return set(reached)

    def _leads_to_join(self, index: int) -> bool:
        """Only there does it matter which part of a tensor was reached."""
        while isinstance(step := self.steps.get(index), View):
            index = step.sources[0]
        return step is not None and step.structural

    def depends_on(self, later: Collection[int], earlier: Collection[int]) -> bool:
        """Whether relevance can flow from a node of ``later`` to one of ``earlier``."""
        reached = set(later)
        for index, step in self.steps.items():
            if index in reached:
                reached.update(step.sources)
        return not reached.isdisjoint(earlier)


def _step_for(node: Node, folding: Folding, recipe: Recipe) -> Step:
    if recipe.rule.name == "gradient" and node.operation not in _SAME_UNDER_ALL_RULES:
        return gradient_step(node, recipe)
    if attends_to_constants(node):
        return stop(node, recipe)
    if node in folding.layers:
        return weighted_step(folding.layers[node], recipe)
    if node in folding.absorbed:
        return Scaled(node, node.inputs)
    if node.operation not in RULES:
        raise no_rule(node)
    return RULES[node.operation](node, recipe)
