"""Attribution by a user's zennit composite, through zennit-crp, on a copy of the model."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from crp.attribution import CondAttribution
from torch import Tensor, nn
from zennit.core import Composite
from zennit.rules import Pass

from ..errors import SetupError
from ..isolation import full_precision
from ..module_state import evaluating
from ..tasks import Batch, Match, Task
from .attribution import Attribution, Conditions
from .graph import Graph
from .layers import Layer
from .rows import Rows


def copy_for_zennit(model: nn.Module, composite: Composite) -> nn.Module:
    """zennit-crp freezes parameters and canonizers rewrite them, so they get their own model."""
    if not isinstance(composite, Composite):
        raise SetupError(f"composite must be a zennit Composite, not {composite!r}.")
    # A LightningModule points to its Trainer, which must not be copied along.
    trainers = [getattr(module, "_trainer", None) for module in model.modules()]
    twin = copy.deepcopy(model, {id(trainer): None for trainer in trainers}).requires_grad_(False)
    for tensor in (*twin.parameters(), *twin.buffers()):
        tensor.data = full_precision(tensor.data)
    for module in twin.modules():
        if getattr(module, "inplace", False):
            module.inplace = False  # type: ignore[assignment]
    return twin


class _Scores(nn.Module):
    """The model as zennit-crp wants it: a batch of one image in, and all scores as its class 0."""

    def __init__(self, model: nn.Module, task: Task, one: Batch, expected: Tensor) -> None:
        super().__init__()
        self.model, self._task, self._one, self._expected = model, task, one, expected

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        # Composites and conditions use the model's own names.
        return self.model.named_modules(*args, **kwargs)

    def forward(self, images: Tensor) -> Tensor:
        scores = self._task.predict(self.model, images[:1].clone(), self._one)[0].scores
        tolerance = 1e-3 * float(self._expected.abs().max())
        if scores.shape != self._expected.shape or not scores.allclose(
            self._expected, 0, tolerance
        ):
            raise SetupError(
                "The composite's canonizers change the model's predictions, so they do not fit "
                "this model. Remove them, or use rule= instead."
            )
        return scores[None, None]


class CompositeAttribution(Attribution):
    """It sees only modules: a sum written in ``forward`` passes relevance as a gradient would."""

    def __init__(
        self,
        graph: Graph,
        layers: dict[str, Layer],
        scores: Tensor,
        model: nn.Module,
        composite: Composite,
        task: Task,
        one: Batch,
    ) -> None:
        super().__init__(graph, layers, [scores])
        self._composite, self._blank = composite, torch.zeros_like(scores)
        self._image = full_precision(one.stacked())
        self._wrapped = _Scores(model, task, one.with_images(self._image), scores)
        self._crp = CondAttribution(self._wrapped, scores.device, no_param_grad=False)
        modules = dict(model.named_modules())
        for name, layer in layers.items():
            if name not in modules or list(layer.axes.values()) != [1]:
                raise SetupError(
                    f"With composite=, a layer must be a module that runs once and returns one "
                    f"tensor with its channels on axis 1. {name!r} is not; use rule= for it."
                )

    def relevance(self, rows: Rows) -> dict[int, Tensor]:
        with self._running():
            results = [
                self._crp(
                    self._image.clone().requires_grad_(),
                    [{}],
                    self._composite,
                    record_layer=list(self.layers),
                    init_rel=self._first_relevance(match),
                    exclude_parallel=False,
                )
                for match in rows.matches
            ]
        return {
            node: torch.stack([result.relevances[name] for result in results])
            for name, layer in self.layers.items()
            for node in layer.axes
        }

    def heatmaps(
        self,
        matches: Sequence[Match],
        conditions: Conditions,
        known: Mapping[int, Tensor] | None = None,
    ) -> Tensor:
        order = self.from_output_to_input(conditions)
        batch = [
            {"y": [0]} | {name: conditions[name][row, 0].nonzero()[:, 0].tolist() for name in order}
            for row in range(len(conditions[order[0]]) if order else 1)
        ]
        with self._running():
            results = self._crp.generate(
                self._image.clone().requires_grad_(),
                batch,
                self._composite,
                init_rel=self._first_relevance(matches[0]),
                batch_size=1,
                verbose=False,
            )
            return torch.cat([result.heatmap.detach() for result in results])[:, None]

    def _first_relevance(self, match: Match) -> Tensor:
        start = self._blank.clone()
        start[match.index] = match.start
        return start[None, None]

    @contextmanager
    def _running(self) -> Iterator[None]:
        """zennit's rules remember one input a module, so a second call would give wrong numbers."""
        context: dict[Any, Any] = {}
        modules = dict(self._wrapped.named_modules())
        rules = {n: self._composite.module_map(context, n, m) for n, m in modules.items()}
        calls: Counter[str] = Counter()

        def count(name: str) -> None:
            calls[name] += 1
            if calls[name] > 1:
                raise SetupError(
                    f"The module {name!r} runs more than once a pass, which zennit's rules cannot "
                    "follow. Use rule= instead of composite=, or leave that module without a rule."
                )

        with ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            stack.enter_context(evaluating(self._wrapped.model.modules()))
            stack.enter_context(self._wrapped.register_forward_pre_hook(lambda *_: calls.clear()))
            for name, rule in rules.items():
                if rule is not None and not isinstance(rule, Pass):
                    hook = modules[name].register_forward_hook(lambda *_, name=name: count(name))
                    stack.enter_context(hook)
            yield
