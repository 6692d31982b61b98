"""Concept relevance under the eight background perturbations of the L-CRP paper."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..model import read_inputs
from ..relevance.explainer import Explainer, Method, traces
from ..relevance.explanation import Object
from ..relevance.recipe import Rule, RuleName
from ..relevance.replay import Replay
from ..tasks import Task

_OPACITIES = (1.0, 0.5)
_PERTURBATIONS = 4 * len(_OPACITIES)


@dataclass(frozen=True, eq=False)
class PerturbedRelevance:
    """For each layer: ``relevance`` is objects × channels, ``perturbed`` objects × 8 × channels."""

    objects: list[Object]
    relevance: dict[str, Tensor] = field(repr=False)
    perturbed: dict[str, Tensor] = field(repr=False)


def perturbations(image: Tensor, background: Tensor, chance: torch.Generator) -> Iterator[Tensor]:
    """Grey noise, coloured noise, grey and one random colour, each opaque and then half so.

    Black and white are each channel's least and greatest value, whatever the normalisation.
    """
    pixels = image.to(torch.promote_types(image.dtype, torch.float32))
    low, high = (end[:, None, None] for end in pixels.flatten(1).aminmax(dim=1))
    noise = partial(torch.rand, generator=chance)
    for shade in (noise(image.shape[1:]), noise(image.shape), torch.tensor(0.5), noise(low.shape)):
        for opacity in _OPACITIES:
            yield pixels.lerp(
                low + shade.to(pixels) * (high - low), opacity * background.to(pixels)
            )


def perturb_backgrounds(
    model: nn.Module,
    images: Any,
    targets: Any,
    layers: str | Sequence[str] | None = None,
    rule: RuleName | Rule | None = None,
    *,
    task: Task | None = None,
    seed: int = 0,
) -> PerturbedRelevance:
    """The inputs of ``BackgroundSensitivity`` (section 4.2.2). Arguments are as in ``explain``.

    The same box, or the same predicted pixels, is explained on each perturbed image, even where
    the model no longer predicts it.

    Example:
        >>> from conceptwatch.functional import background_sensitivity
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 2, 1))
        >>> found = perturb_backgrounds(model, torch.rand(1, 3, 8, 8), torch.randint(2, (1, 8, 8)))
        >>> background_sensitivity(found.relevance["0"], found.perturbed["0"], True).shape
        torch.Size([8])
    """
    frozen, batch = read_inputs(model, images, targets, task)
    chance = torch.Generator().manual_seed(seed)
    explainer = Explainer(frozen, layers, Method.of(rule), replays=True)
    objects, rows = [], []
    for position, trace in traces(explainer, batch):
        replay, image = Replay(trace.output), batch.images[position]
        for match in trace.matches:
            objects.append(Object.of(position, match))
            rows.append(trace.relevance(match))
            for pixels in perturbations(image, objects[-1].background, chance):
                output = frozen.call(partial(replay.on, pixels))
                start = frozen.task.start_at(output.tensor, match)
                rows.append(explainer.along(trace, output).relevance(replace(match, start=start)))
    stacked = {
        name: torch.cat([trace.like, *(row[name] for row in rows)]).view(
            -1, 1 + _PERTURBATIONS, layer.channels
        )
        for name, layer in trace.attribution.layers.items()
    }
    return PerturbedRelevance(
        objects, {k: v[:, 0] for k, v in stacked.items()}, {k: v[:, 1:] for k, v in stacked.items()}
    )
