"""``explain``: L-CRP for a batch of images, without Lightning."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..batching import joined, to_host
from ..errors import SetupError
from ..model import read_inputs
from ..tasks import Mask, Match, Task
from .attribution import Attribution
from .explainer import EstimatorName, Explainer, Method, map_finite
from .recipe import Rule, RuleName
from .trace import Trace

Concepts = int | Sequence[int] | Tensor


@dataclass(frozen=True)
class Object:
    """A labelled object that the model predicted.

    Attributes:
        image: the image's index in the batch.
        label: the class index.
        score: the box's class score, or the mean probability over the predicted pixels.
        box: a detector's predicted box, xyxy in pixels.
    """

    image: int
    label: int
    score: float
    box: tuple[float, float, float, float] | None
    # A crowd's masks at full size would take boxes × pixels, so each is made when it is asked for.
    _region: Mask = field(repr=False, compare=False)
    _valid: Mask = field(repr=False, compare=False)
    _device: torch.device = field(repr=False, compare=False)

    @classmethod
    def of(cls, trace: Trace, match: Match) -> Object:
        image, masks = trace.places[match.image], (match.region, match.valid)
        return cls(image, match.label, match.score, match.box, *masks, match.start.device)

    @property
    def region(self) -> Tensor:
        """height × width, true on the labelled mask or box."""
        return self._region.to_tensor(self._device)

    @property
    def background(self) -> Tensor:
        """height × width, true outside the object. Ignored pixels and padding are in neither."""
        return (self._valid - self._region).to_tensor(self._device)


@dataclass(frozen=True, eq=False)
class Explanation:
    """The result of ``explain``.

    Attributes:
        objects: in the order of the images, then of their labels.
        relevance: for each layer, objects × channels: the relevance summed over each channel.
        context: for each layer, objects × channels in [0, 1]. NaN where a concept has no positive
            attribution or was not among the ``signed_concepts``, and where no pixel is background.
    """

    objects: list[Object]
    relevance: dict[str, Tensor] = field(repr=False)
    context: dict[str, Tensor] = field(repr=False)
    _sources: list[tuple[Attribution, Match]] = field(repr=False, default_factory=list)

    @classmethod
    def of(cls, trace: Trace, matches: Sequence[Match]) -> Explanation:
        """For these objects of a recorded batch."""
        objects = [Object.of(trace, match) for match in matches]
        return cls(objects, *trace.scores(matches), [(trace.attribution, m) for m in matches])

    @classmethod
    def join(cls, parts: Sequence[Explanation]) -> Explanation:
        """The objects of all parts, one after another."""
        return cls(
            [each for part in parts for each in part.objects],
            joined([part.relevance for part in parts]),
            joined([part.context for part in parts]),
            [each for part in parts for each in part._sources],
        )

    @property
    def layers(self) -> list[str]:
        return list(self.relevance)

    @property
    def labels(self) -> Tensor:
        """Each object's class index."""
        return torch.tensor([each.label for each in self.objects], dtype=torch.long)

    def scores_by_object(self) -> list[Explanation]:
        """Each object's scores on the CPU, without the recorded pass that heatmaps need."""
        tables = to_host([*self.relevance.values(), *self.context.values()])
        relevance = dict(zip(self.layers, tables, strict=False))
        context = dict(zip(self.layers, tables[len(relevance) :], strict=True))
        return [
            Explanation(
                [each],
                {name: rows[place, None].clone() for name, rows in relevance.items()},
                {name: rows[place, None].clone() for name, rows in context.items()},
            )
            for place, each in enumerate(self.objects)
        ]

    def heatmap(
        self,
        index: int,
        layer: str | None = None,
        concept: Concepts | None = None,
        *,
        conditions: Mapping[str, Concepts] | None = None,
    ) -> Tensor:
        """Equation 3: where on the image (height × width) a part of an object's relevance lands.

        Args:
            index: the object's place in ``objects``.
            layer: keep only what passes through this layer. By default, the whole explanation.
            concept: keep only this channel of the layer, or these channels.
            conditions: concepts by layer, for relevance that passes through all of them in turn.
        """
        if not -len(self.objects) <= index < len(self.objects):
            raise IndexError(f"There is no object {index}: {len(self.objects)} were found.")
        if concept is not None and layer is None:
            raise SetupError(f"A concept needs its layer. The layers are {self.layers}.")
        wanted: dict[str, Concepts | None] = dict(conditions or {})
        if layer is not None:
            if layer in wanted:
                raise SetupError(f"{layer!r} is given both as layer and in conditions. Give one.")
            wanted[layer] = concept
        attribution, match = self._sources[index]
        with attribution.isolated():
            chosen = {name: self._chosen(name, concepts) for name, concepts in wanted.items()}
            return attribution.heatmaps([match], chosen)[0, match.image]

    def _chosen(self, layer: str, concepts: Concepts | None) -> Tensor:
        if layer not in self.relevance:
            raise SetupError(
                f"The layer {layer!r} was not explained. Add it to layers=, or use {self.layers}."
            )
        channels = torch.arange(self.relevance[layer].shape[1], device=self.relevance[layer].device)
        given = channels if concepts is None else torch.as_tensor(concepts, device=channels.device)
        if given.dtype == torch.bool or not torch.isin(given, channels).all():
            raise SetupError(
                f"The concepts of {layer!r} are the numbers 0 to {len(channels) - 1}, "
                f"not {concepts}."
            )
        return torch.isin(channels, given)[None, None]


def explain(
    model: nn.Module,
    images: Any,
    targets: Any,
    layers: str | Sequence[str] | None = None,
    rule: RuleName | Rule | None = None,
    *,
    task: Task | None = None,
    composite: Any = None,
    estimator: EstimatorName = "heatmap",
    signed_concepts: int | None = 10,
) -> Explanation:
    """Find which concepts the model uses for each object, and how much of each is background.

    This is L-CRP (Dreyer et al., 2023). A concept is one channel of a layer. The model runs in
    evaluation mode and at least float32, and is left as it was.

    Args:
        model: a segmentation or detection model, unedited.
        images: N × channels × height × width, or a list of images.
        targets: masks, or one dict an image with ``boxes`` and ``labels``.
        layers: names from ``named_modules()`` or glob patterns. By default, three across the depth.
        rule: ``"zplus"`` (the default), ``"gamma"``, ``"epsilon"``, ``"gradient"`` or a ``Rule``.
        task: a ``Segmentation`` or ``Detection``. By default it follows from the targets.
        composite: a zennit composite to use instead of ``rule``.
        estimator: the map that equation 8 measures: the concept's ``"heatmap"`` on the image, or
            the layer's own ``"relevance"`` or ``"activation"``.
        signed_concepts: under any rule but z⁺, and under a composite, a heatmap's context score
            costs one pass. This many of each object's most relevant concepts a layer get one;
            None means all.

    Example:
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 2, 1))
        >>> images, masks = torch.rand(1, 3, 16, 16), torch.randint(2, (1, 16, 16))
        >>> result = explain(model, images, masks, layers=["0"])
        >>> result.context["0"].shape == (len(result.objects), 8)
        True
        >>> result.heatmap(0, "0", concept=5).shape
        torch.Size([16, 16])
    """
    frozen, batch = read_inputs(model, images, targets, task)
    explainer = Explainer(frozen, layers, Method.of(rule, composite, estimator, signed_concepts))
    parts = map_finite(explainer, lambda trace: Explanation.of(trace, trace.matches), batch)
    return Explanation.join(parts)
