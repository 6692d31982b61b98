"""``flip_curves``: concept flipping and insertion for a batch of images, without Lightning."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..batching import joined
from ..errors import SetupError
from ..model import read_inputs
from ..relevance.explainer import Explainer, map_finite
from ..relevance.explanation import Object
from ..relevance.flipping import Flipper
from ..relevance.recipe import Rule
from ..relevance.trace import Trace
from ..tasks import Task
from .rankings import Ranking, attributions, method_for
from .sampling import DEFAULT_STEPS, Curve, sampled_curves


@dataclass(frozen=True, eq=False)
class FlipCurves:
    """One ranking's curves. Each dict has an entry for each layer.

    Attributes:
        objects: as in ``Explanation``.
        attribution: objects × channels: what the concepts were ranked by.
        flipping: objects × (channels + 1): the logit with the first 0, 1, … concepts set to zero.
        insertion: the same, with only those concepts kept.
    """

    objects: list[Object]
    attribution: dict[str, Tensor] = field(repr=False)
    flipping: dict[str, Tensor] = field(repr=False)
    insertion: dict[str, Tensor] = field(repr=False)


def measure_curves(
    flipper: Flipper,
    ranked: Mapping[str, Tensor] | None,
    random: Mapping[str, Tensor] | None,
    steps: int | None,
) -> dict[str, Tensor]:
    """For each layer, objects × rankings × 2 (flipping, insertion) × (channels + 1).

    ``ranked`` and ``random`` are attributions of the flipper's objects. One may be absent.
    """
    wholes, found = flipper.logits.tolist(), {}
    modes = [(ranked, False), (ranked, True), (random, False)]
    for layer, table in (ranked or random or {}).items():
        curves = [
            Curve(owner, attribution[layer][owner], inserts)
            for owner in range(len(wholes))
            for attribution, inserts in modes
            if attribution is not None
        ]
        values = torch.zeros(0, table.shape[1] + 1)
        if curves:
            values = sampled_curves(partial(flipper.flipped, layer), curves, wholes, steps)
        values = values.view(len(wholes), 2 * bool(ranked) + bool(random), values.shape[1])
        if random is not None:
            # Read backwards, a flipping curve inserts the concepts in an order that is as random.
            values = torch.cat([values, values[:, -1:].flip(2)], 1)
        found[layer] = torch.unflatten(values, 1, (values.shape[1] // 2, 2))
    return found


def check_steps(steps: int | None) -> None:
    if steps is not None and (not isinstance(steps, int) or steps < 1):
        raise SetupError(f"steps must be a whole number of at least 1, or None, not {steps!r}.")


def flip_curves(
    model: nn.Module,
    images: Any,
    targets: Any,
    layers: str | Sequence[str] | None = None,
    ranking: Ranking | Rule = "zplus",
    *,
    task: Task | None = None,
    steps: int | None = DEFAULT_STEPS,
    seed: int = 0,
) -> FlipCurves:
    """Set a layer's channels to zero in the order of a ranking, and follow each object's logit.

    The logit is a box's class logit, even where NMS would now drop the box, or the mean logit over
    the pixels that were first predicted. The first arguments are as in ``explain``.

    Args:
        ranking: a rule, ``"max_activation"``, ``"mean_activation"`` or ``"random"``.
        steps: how many points between a curve's ends are measured. None measures all.
        seed: for the random ranking.

    Example:
        >>> from conceptwatch.functional import concept_faithfulness
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 2, 1))
        >>> batch = torch.rand(2, 3, 16, 16), torch.randint(2, (2, 16, 16))
        >>> ranked, random = (flip_curves(model, *batch, "1", by) for by in ("epsilon", "random"))
        >>> concept_faithfulness(ranked.flipping["1"], random.flipping["1"])["margin"] > 0
        tensor(True)
    """
    check_steps(steps)
    frozen, batch = read_inputs(model, images, targets, task)
    explainer = Explainer(frozen, layers, method_for(ranking), after_norms=True, replays=True)

    def work(trace: Trace) -> tuple[list[Object], dict[str, Tensor], dict[str, Tensor]]:
        seeds = [trace.seed_for(match, seed) for match in trace.matches]
        own = attributions(ranking, trace, trace.matches, seeds)
        ranked, random = (None, own) if ranking == "random" else (own, None)
        curves = measure_curves(Flipper(frozen, trace, trace.matches), ranked, random, steps)
        return [Object.of(trace, match) for match in trace.matches], own, curves

    objects, ranked, curves = zip(*map_finite(explainer, work, batch), strict=True)
    pairs = joined(curves)
    return FlipCurves(
        [each for own in objects for each in own],
        joined(ranked),
        {name: pair[:, 0, 0] for name, pair in pairs.items()},
        {name: pair[:, 0, 1] for name, pair in pairs.items()},
    )
