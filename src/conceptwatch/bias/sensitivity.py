"""Concept relevance under the eight background perturbations of the L-CRP paper."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..batching import BatchSize, joined, values_on_host
from ..concepts.objects import Matches, map_objects
from ..concepts.summary import Sensitivity
from ..functional.context import layer_context, relevance_share
from ..metrics import BackgroundSensitivity
from ..model import read_inputs
from ..relevance.explainer import Explainer, Method, map_finite
from ..relevance.explanation import Object
from ..relevance.recipe import Rule, RuleName
from ..relevance.replay import Replay
from ..relevance.rows import Rows
from ..relevance.trace import Trace
from ..sampling import ObjectId, Sample
from ..sampling.sample import group_by
from ..tasks import Match, Task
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


def _perturbed_relevance(
    explainer: Explainer, trace: Trace, matches: Sequence[Match], seeds: Sequence[int]
) -> dict[str, Tensor]:
    """objects × 9 × channels for each layer: on the image, and then on its perturbations."""
    if not matches:
        empty = trace.relevance([]).items()
        return {k: v[:, None].expand(0, 1 + _PERTURBATIONS, -1) for k, v in empty}
    model, replay = explainer.model, Replay(trace.outputs)
    images = as_floats(torch.stack(list(trace.images)))

    def perturbed(row: Rows, places: list[int]) -> dict[str, Tensor]:
        variants = images.repeat(_PERTURBATIONS, 1, 1, 1, 1)
        for match, place in zip(row.matches, places, strict=True):
            chance = torch.Generator().manual_seed(seeds[place])
            own = perturbations(images[match.image], Object.of(trace, match).background, chance)
            variants[:, match.image] = torch.stack([*own])
        found = [trace.relevance(row.matches)]
        for pixels in variants:
            outputs, start_at = model.call(partial(replay.on, pixels)), model.task.start_at
            moved = [replace(m, start=start_at(outputs[m.image].tensor, m)) for m in row.matches]
            found.append(explainer.along(trace, outputs).relevance(moved))
        return {name: torch.stack([each[name] for each in found], 1) for name in found[0]}

    return Rows(matches).map(perturbed, BatchSize(1))


def class_sensitivities(
    explainer: Explainer, sample: Sample, objects: Sequence[ObjectId], seed: int
) -> dict[int, dict[str, Sensitivity]]:
    """By label and layer, over these objects. ``explainer`` must keep its records for replays."""

    def work(trace: Trace, matches: Matches) -> dict[ObjectId, dict[str, Tensor]]:
        seeds = [each.seed(seed) for each in matches]
        tables = values_on_host(_perturbed_relevance(explainer, trace, [*matches.values()], seeds))
        rows = ({k: v[n, None].clone() for k, v in tables.items()} for n in range(len(matches)))
        return dict(zip(matches, rows, strict=True))

    def sensitivity(table: Tensor) -> Sensitivity:
        table = table[table.isfinite().flatten(1).all(1)]
        # Every rank has all objects, so there is nothing to synchronise.
        metric = BackgroundSensitivity(table.shape[2], sync_on_compute=False)
        metric.update(table[:, 0], table[:, 1:])
        concepts, shares = metric.compute().view(-1), relevance_share(table[:, 0]).nanmean(0)
        return Sensitivity(float(layer_context(shares, concepts)), concepts.tolist())

    results = map_objects(explainer, sample, objects, work, "Perturbing backgrounds")
    found = {each: tables for own in results for each, tables in own.items()}
    return {
        label: {k: sensitivity(v) for k, v in joined([found[each] for each in own]).items()}
        for label, own in group_by(sorted(found), lambda each: each.label).items()
    }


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
        objects = [Object.of(trace, match) for match in trace.matches]
        seeds = [trace.seed_for(match, seed) for match in trace.matches]
        return objects, _perturbed_relevance(explainer, trace, trace.matches, seeds)

    objects, tables = zip(*map_finite(explainer, work, batch), strict=True)
    stacked = joined(tables)
    return PerturbedRelevance(
        [each for own in objects for each in own],
        {name: table[:, 0] for name, table in stacked.items()},
        {name: table[:, 1:] for name, table in stacked.items()},
    )
