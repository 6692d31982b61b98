"""Records batches of images, and finds their objects and layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, TypeVar, get_args

import torch
from torch import nn

from ..errors import SetupError
from ..isolation import isolated
from ..model import FrozenModel
from ..tasks import Annotation, Batch, Prediction
from ..tasks.numbering import MaskValues
from ..tasks.prediction import are_finite
from ..tracing.tape import Node, ancestry, varies
from .attribution import Attribution
from .context import Estimator, Latent, OnePass, per_concept
from .graph import Graph
from .layers import Layer, Request, default_layers, find_layers, norms_after, parse_layers
from .outputs import gives_probabilities
from .recipe import Recipe, Rule, RuleName
from .recording import Recording, record
from .splitting import RecordSizes, split_by_image
from .trace import Trace

Result = TypeVar("Result")
EstimatorName = Literal["heatmap", "relevance", "activation"]


@dataclass(frozen=True)
class Method:
    """How to explain. The fields are the arguments of ``explain`` with the same names.

    ``ranking`` is a second rule, by which a monitor orders the concepts.
    """

    rule: Rule
    composite: Any
    estimator: EstimatorName
    signed_concepts: int | None
    ranking: Rule | None = None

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
        # Signed rules divide by sums of the record, and flipping subtracts nearly equal logits.
        rules = filter(None, (method.rule, method.ranking))
        self._tf32 = all(rule.non_negative for rule in rules) and not replays
        self._names: list[str] | None = None
        self._copy: nn.Module | None = None
        if method.composite is not None:
            from .composite import copy_for_zennit  # zennit-crp is slow to import

            with torch.inference_mode(False), torch.no_grad():
                self._copy = copy_for_zennit(model.module, method.composite)
        self._recipe = Recipe(method.rule, model.parameter_memory)
        self._ranking = (
            None if method.ranking is None else Recipe(method.ranking, model.parameter_memory)
        )
        self._sizes = (
            RecordSizes(model.device) if self._copy is None else RecordSizes(model.device, 1)
        )

    def watched(self, one: Batch) -> list[str]:
        """The modules whose outputs a record has to mark."""
        return [module for request in self._requests(one) for module in request.modules]

    def map(self, work: Callable[[Trace], Result], batch: Batch) -> list[Result]:
        """``work`` on traces that cover the batch. After a failure it gets fewer images again."""
        return self._sizes.map(lambda part: work(self.trace(batch[part], part.start)), batch)

    def trace(self, batch: Batch, first: int = 0) -> Trace:
        """For images of one form, of which the first has this place."""
        with isolated(self.model.device, exact=not self._tf32):
            task, requests = self.model.task, self._requests(batch[0])
            recording = record(self.model, batch, self.watched(batch[0]), self._tf32)
            predictions = recording.output
            annotations = task.annotate(batch, predictions[0].num_classes).annotations
            outputs = [recording.recorder.node_of(each.scores) for each in predictions]
            graph = Graph(outputs, recording.recorder.image, self._recipe)
            layers = self._layers(batch, requests, recording, graph)
            scores = [node.tensor for node in outputs]
            attribution = Attribution(graph, layers, scores)
            if self._copy is not None:
                from .composite import CompositeAttribution

                attribution = CompositeAttribution(
                    graph, layers, scores[0].clone(), self._copy, self.method.composite, task, batch
                )
            ranker = None
            if self._ranking is not None:
                ranker = Attribution(
                    Graph(outputs, recording.recorder.image, self._ranking), layers, scores
                )
            is_finite = are_finite(predictions)
            judged = outputs[is_finite.index(max(is_finite))]
            probabilities = task.has_boxes or gives_probabilities(judged, task.probabilities)
            matches = task.match(predictions, annotations, probabilities)
            return Trace(
                range(first, first + len(batch)),
                [*batch.images],
                annotations,
                predictions,
                is_finite,
                outputs if self._replays else [Node(each) for each in scores],
                probabilities,
                [match for match in matches if is_finite[match.image]],
                attribution,
                self._estimator(attribution, annotations, outputs),
                ranker,
            )

    def along(self, trace: Trace, outputs: Sequence[Node]) -> Trace:
        """The objects of ``trace`` under this explainer's rule, on its record or a replay of it."""
        with isolated(self.model.device):
            graph = Graph(outputs, ancestry(*filter(varies, outputs))[0], self._recipe)
            attribution = Attribution(graph, trace.attribution.layers, [n.tensor for n in outputs])
            estimator = self._estimator(attribution, trace.annotations, outputs)
            return replace(trace, outputs=outputs, attribution=attribution, estimator=estimator)

    def _layers(
        self,
        batch: Batch,
        requests: Sequence[Request],
        recording: Recording[list[Prediction]],
        graph: Graph,
    ) -> dict[str, Layer]:
        calls, modules = recording.calls, self.model.modules
        found = find_layers(requests, calls, modules, graph.shapes)
        split = split_by_image(self.model, batch, recording, found, self._tf32)
        if self._names is None:
            self._names = [*find_layers(requests, calls, modules, graph.reachable())]
        return {name: split[name] for name in self._names}

    def _requests(self, one: Batch) -> list[Request]:
        if self.layers is None:
            recording = record(self.model, one)
            with isolated(self.model.device):
                output = recording.recorder.node_of(recording.output[0].scores)
                graph = Graph([output], recording.recorder.image, self._recipe)
                path, modules = ancestry(output), self.model.modules
                self.layers = default_layers(path, graph, modules)
                if self._after_norms:
                    self.layers = norms_after(self.layers, path, graph, modules)
        return parse_layers(self.layers, self.model.modules)

    def _estimator(
        self, attribution: Attribution, annotations: Sequence[Annotation], outputs: Sequence[Node]
    ) -> Estimator:
        valid, name = [annotation.valid for annotation in annotations], self.method.estimator
        if name != "heatmap":
            path = ancestry(*filter(varies, outputs))
            return Latent(attribution, valid, path, name == "activation")
        if self.method.rule.non_negative:
            return OnePass(attribution, valid)
        return partial(per_concept, attribution, valid, self.method.signed_concepts)


def map_finite(explainer: Explainer, work: Callable[[Trace], Result], batch: Batch) -> list[Result]:
    """``Explainer.map`` for a user's own batch, in which a bad image is an error."""

    def checked(trace: Trace) -> tuple[Result, Sequence[Annotation], int | None]:
        if not all(trace.is_finite):
            raise SetupError(
                f"The model's scores for image {trace.places[trace.is_finite.index(False)]} are "
                "NaN or infinite. Check the image and the weights."
            )
        return work(trace), trace.annotations, trace.predictions[0].num_classes

    results, annotations, outputs = zip(*explainer.map(checked, batch), strict=True)
    with explainer.model.task.own_advice():
        MaskValues().add(each for own in annotations for each in own).check(outputs[0])
    return list(results)
