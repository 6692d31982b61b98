"""Explains images one at a time: record, find the objects, propagate, score."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from ..errors import SetupError
from ..isolation import isolated
from ..model import FrozenModel
from ..tasks import Annotation, Batch, Match, Prediction
from ..tracing.tape import Node, ancestry
from .attribution import Attribution
from .context import Estimator, Latent, OnePass, channel_sums, per_concept
from .graph import Graph
from .layers import Request, default_layers, find_layers, norms_after, parse_layers
from .outputs import gives_probabilities
from .recipe import Recipe, Rule, RuleName
from .recording import record

EstimatorName = Literal["heatmap", "relevance", "activation"]


@dataclass(frozen=True)
class Method:
    """How to explain. The fields are the arguments of ``explain`` with the same names."""

    rule: Rule
    composite: Any
    estimator: EstimatorName
    signed_concepts: int | None

    @classmethod
    def of(
        cls,
        rule: RuleName | Rule | None = None,
        composite: Any = None,
        estimator: EstimatorName = "heatmap",
        signed_concepts: int | None = 10,
    ) -> Method:
        if rule is not None and composite is not None:
            raise SetupError("Pass rule= or composite=, not both.")
        if estimator not in get_args(EstimatorName):
            raise SetupError(
                f"Unknown estimator {estimator!r}. Choose one of {get_args(EstimatorName)}."
            )
        if signed_concepts is not None and signed_concepts < 0:
            raise SetupError(f"signed_concepts must be 0 or more, not {signed_concepts}.")
        if not isinstance(rule, Rule):
            # With a composite the graph only finds the layers, and the gradient needs no rules.
            rule = Rule(rule or ("zplus" if composite is None else "gradient"))
        return cls(rule, composite, estimator, signed_concepts)


@dataclass(frozen=True)
class Trace:
    """One recorded image, from which its objects can be explained."""

    annotation: Annotation
    matches: list[Match]
    prediction: Prediction
    output: Node
    attribution: Attribution
    estimator: Estimator

    @property
    def like(self) -> Tensor:
        return self.output.like

    def relevance(self, match: Match) -> dict[str, Tensor]:
        """One object's concept relevance: one value a channel for each layer."""
        with isolated(self.like.device):
            maps, blank = self.attribution.relevance([match]), self.like.new_zeros(1)
            layers = self.attribution.layers
            return {name: channel_sums(layer, maps, blank)[0] for name, layer in layers.items()}

    def scores(self, matches: Sequence[Match]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Concept relevance and context scores: objects × channels for each layer."""
        layers = self.attribution.layers

        def score(part: slice) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
            maps = self.attribution.relevance(matches[part])
            blank = self.like.new_zeros(len(matches[part]))
            sums = {name: channel_sums(layer, maps, blank) for name, layer in layers.items()}
            return sums, self.estimator(matches[part], maps)

        with isolated(self.like.device):
            empty = {name: self.like.new_zeros(0, layer.channels) for name, layer in layers.items()}
            parts = [(empty, empty), *self.attribution.graph.batch_size.map(score, len(matches))]
            return _joined([sums for sums, _ in parts]), _joined([scores for _, scores in parts])


def _joined(parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


class Explainer:
    """For one state of the model: it keeps prepared weights, so make a new one after training.

    With ``after_norms``, a default layer is the batch norm after a convolution. It has the same
    relevance, and only there does a zero switch the concept off. Without ``replays``, a trace lets
    go of the record, whose memory propagation then uses.
    """

    def __init__(
        self,
        model: FrozenModel,
        layers: str | Sequence[str] | None,
        method: Method,
        after_norms: bool = False,
        replays: bool = False,
    ) -> None:
        self.model, self.method, self.layers = model, method, layers
        self._after_norms, self._replays = after_norms, replays
        self._names: list[str] | None = None
        self._copy: nn.Module | None = None
        if method.composite is not None:
            from .composite import copy_for_zennit  # zennit-crp is slow to import

            with torch.inference_mode(False), torch.no_grad():
                self._copy = copy_for_zennit(model.module, method.composite)
        self._recipe = Recipe(method.rule, model.parameter_memory)

    def watched(self, one: Batch) -> list[str]:
        """The modules whose outputs a record has to mark."""
        return [module for request in self._requests(one) for module in request.modules]

    def trace(self, one: Batch) -> Trace:
        """For a batch of one image."""
        with isolated(self.model.device):
            requests, modules, task = self._requests(one), self.model.modules, self.model.task
            recording = record(self.model, one, self.watched(one))
            prediction = recording.output
            [annotation] = task.annotate(one, prediction.num_classes).annotations
            node = recording.recorder.node_of(prediction.scores)
            graph = Graph(node, recording.recorder.image, self._recipe)
            if self._names is None:
                self._names = [*find_layers(requests, recording.calls, modules, graph.reachable())]
            found = find_layers(requests, recording.calls, modules, graph.shapes)
            layers = {name: found[name] for name in self._names}
            scores = node.tensor
            attribution = Attribution(graph, layers, scores)
            if self._copy is not None:
                from .composite import CompositeAttribution

                attribution = CompositeAttribution(
                    graph, layers, scores.clone(), self._copy, self.method.composite, task, one
                )
            matches = task.match(
                prediction, annotation, gives_probabilities(node, task.probabilities)
            )
            output = node if self._replays else Node(scores)
            estimator = self._estimator(attribution, node)
            return Trace(annotation, matches, prediction, output, attribution, estimator)

    def along(self, trace: Trace, output: Node) -> Trace:
        """The objects of ``trace`` under this explainer's rule, on its record or a replay of it."""
        with isolated(self.model.device):
            graph = Graph(output, ancestry(output)[0], self._recipe)
            attribution = Attribution(graph, trace.attribution.layers, output.tensor)
            estimator = self._estimator(attribution, output)
            return replace(trace, output=output, attribution=attribution, estimator=estimator)

    def _requests(self, one: Batch) -> list[Request]:
        if self.layers is None:
            recording = record(self.model, one)
            with isolated(self.model.device):
                output = recording.recorder.node_of(recording.output.scores)
                graph = Graph(output, recording.recorder.image, self._recipe)
                path, modules = ancestry(output), self.model.modules
                self.layers = default_layers(path, graph, modules)
                if self._after_norms:
                    self.layers = norms_after(self.layers, path, graph, modules)
        return parse_layers(self.layers, self.model.modules)

    def _estimator(self, attribution: Attribution, scores: Node) -> Estimator:
        like = scores.like
        if self.method.estimator != "heatmap":
            return Latent(attribution, ancestry(scores), self.method.estimator == "activation")
        if self.method.rule.non_negative:
            return OnePass(attribution, like)
        return partial(per_concept, attribution, like, self.method.signed_concepts)


def traces(explainer: Explainer, batch: Batch) -> Iterator[tuple[int, Trace]]:
    """Each image's place and trace."""
    for position, one in enumerate(batch):
        trace = explainer.trace(one)
        if not trace.prediction.is_finite:
            raise SetupError(
                f"The model's scores for image {position} are NaN or infinite. Check the image and "
                "the weights."
            )
        yield position, trace
