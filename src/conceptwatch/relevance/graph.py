"""Propagation through one recorded pass: relevance down to the image, and masks up from it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor

from ..batching import BatchSize
from ..errors import NoRuleError
from ..tracing.tape import IMAGE, LAYER, VIEW, WRITE, Node, ancestry, varies
from .folding import Folding
from .recipe import Recipe
from .rules.elementwise import Scaled, stop
from .rules.gradient import gradient_step
from .rules.products import attends_to_constants
from .rules.registry import RULES, no_rule
from .rules.step import Step
from .rules.weighted import weighted_step

_SAME_UNDER_ALL_RULES = frozenset({VIEW, WRITE, LAYER, "cat", "clone", "_to_copy", "copy"})
# A batch of the largest tensor stays under this many elements, which bounds the working memory.
_BATCH_ELEMENTS = 2**22


class Graph:
    """The steps between the class scores and the image. Nodes are named by their index."""

    def __init__(self, scores: Node, image: Node, recipe: Recipe) -> None:
        path = ancestry(scores)
        if not varies(scores) or path[0].operation != IMAGE:
            raise NoRuleError(
                "The class scores were not computed from the image by PyTorch operations. If a "
                "module leaves PyTorch (NumPy, a hand-written kernel), give it a rule with "
                "cw.register_rule(ModuleClass, kind); or name the network itself with model=."
            )
        self.scores, self.image = scores.index, image.index
        self.rule = recipe.rule
        folding = Folding(path)
        self.weighted = {node.index for node in folding.layers}
        # A weighted layer hands relevance to all of its input, so there are no zeros to look for.
        self._dense = {layer.source.index for layer in folding.layers.values()}
        self.folded_into = {node.index: end.index for node, end in folding.ends.items()}
        self.shapes = {scores.index: scores.shape, image.index: image.shape}
        self.steps: dict[int, Step] = {}
        for node in reversed(path[1:]):
            if node.index in self.shapes:
                step = self.steps[node.index] = _step_for(node, folding, recipe)
                self.shapes.update(zip(step.sources, step.source_shapes, strict=True))
        self.batch_size = BatchSize(
            max(1, _BATCH_ELEMENTS // max(map(math.prod, self.shapes.values())))
        )

    def backward(
        self, starts: Mapping[int, Tensor], wanted: Collection[int]
    ) -> Iterator[tuple[int, Tensor]]:
        """Equations 1 and 2: yields each wanted node that relevance reaches, with that relevance.

        Tensors are (batch, *node's shape).
        """
        leads_to_wanted = set(wanted)
        for index, step in reversed(self.steps.items()):
            if not leads_to_wanted.isdisjoint(step.sources):
                leads_to_wanted.add(index)
        waiting = dict(starts)
        for index in (*self.steps, self.image):
            relevance = waiting.pop(index, None)
            if relevance is None or not relevance.numel():
                continue
            if index in wanted:
                yield index, relevance
            if index == self.image or leads_to_wanted.isdisjoint(self.steps[index].sources):
                continue
            step = self.steps[index]
            selective = step.selective and index not in self._dense
            for source, part in zip(step.sources, step.backward(relevance), strict=True):
                if source in leads_to_wanted and (not selective or _has_mass(part)):
                    waiting[source] = waiting[source] + part if source in waiting else part

    def jvp(self, masks: Tensor, wanted: Collection[int]) -> Iterator[tuple[int, Tensor]]:
        """The transpose of ``backward``, from (batch, *image's shape) up to each wanted node.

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
        reached: dict[int, Tensor] = {self.scores: torch.ones(())}
        for index, step in self.steps.items():
            if index not in reached:
                continue
            where, reached[index] = reached[index], torch.ones(())
            parts = [reached[index]] * len(step.sources)
            if step.structural and 0 not in self.shapes[index]:
                parts = step.backward(where.expand(1, *self.shapes[index]))
            for source, part in zip(step.sources, parts, strict=True):
                if not part.numel() or part.ndim == 0 or _has_mass(part):
                    reached[source] = reached.get(source, 0) + part
        return set(reached)

    def depends_on(self, later: Collection[int], earlier: Collection[int]) -> bool:
        """Whether relevance can flow from a node of ``later`` to one of ``earlier``."""
        reached = set(later)
        for index, step in self.steps.items():
            if index in reached:
                reached.update(step.sources)
        return not reached.isdisjoint(earlier)


def _has_mass(batch: Tensor) -> bool:
    return bool(batch.numel() and (batch.sum() != 0 or batch.any()))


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
