"""Concept relevance under the eight background perturbations of the L-CRP paper."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..batching import BatchSize, joined
from ..model import read_inputs
from ..relevance.explainer import Explainer, Method, map_finite
from ..relevance.explanation import Object
from ..relevance.recipe import Rule, RuleName
from ..relevance.replay import Replay
from ..relevance.rows import Rows
from ..relevance.trace import Trace
from ..tasks import Task
from .pixels import as_floats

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
    pixels = as_floats(image)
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
    explainer = Explainer(frozen, layers, Method.of(rule), replays=True)

    def work(trace: Trace) -> tuple[list[Object], dict[str, Tensor]]:
        replay, images = Replay(trace.outputs), as_floats(batch.take(trace.places).stacked())
        objects = [Object.of(trace, match) for match in trace.matches]

        def perturbed(row: Rows, places: list[int]) -> dict[str, Tensor]:
            variants = images.repeat(_PERTURBATIONS, 1, 1, 1, 1)
            for match, place in zip(row.matches, places, strict=True):
                chance = torch.Generator().manual_seed(trace.seed_for(match, seed))
                own = perturbations(images[match.image], objects[place].background, chance)
                variants[:, match.image] = torch.stack([*own])
            found = [trace.relevance(row.matches)]
            for pixels in variants:
                outputs = frozen.call(partial(replay.on, pixels))
                start_at = frozen.task.start_at
                moved = [
                    replace(m, start=start_at(outputs[m.image].tensor, m)) for m in row.matches
                ]
                found.append(explainer.along(trace, outputs).relevance(moved))
            return {name: torch.stack([each[name] for each in found], 1) for name in found[0]}

        if not objects:
            empty = trace.relevance([]).items()
            return [], {k: v[:, None].expand(0, 1 + _PERTURBATIONS, -1) for k, v in empty}
        return objects, Rows(trace.matches).map(perturbed, BatchSize(1))

    objects, tables = zip(*map_finite(explainer, work, batch), strict=True)
    stacked = joined(tables)
    return PerturbedRelevance(
        [each for own in objects for each in own],
        {name: table[:, 0] for name, table in stacked.items()},
        {name: table[:, 1:] for name, table in stacked.items()},
    )
