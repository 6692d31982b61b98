"""``flip_curves``: concept flipping and insertion for a batch of images, without Lightning."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import SetupError
from ..model import read_inputs
from ..relevance.explainer import Explainer, traces
from ..relevance.explanation import Object
from ..relevance.flipping import Flipper
from ..relevance.recipe import Rule
from ..tasks import Task
from .rankings import Ranking, attributions, method_for
from .sampling import DEFAULT_STEPS, sampled_curves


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


def both_curves(
    flipper: Flipper, layer: str, attribution: Tensor, is_random: bool, steps: int | None
) -> Tensor:
    """2 × (channels + 1): flipping, then insertion."""
    sample = partial(sampled_curves, partial(flipper.logits, layer))
    if not is_random:
        return sample([(attribution, False), (attribution, True)], float(flipper.logit), steps)
    # Read backwards, a flipping curve inserts the concepts in the opposite order, as random a one.
    [curve] = sample([(attribution, False)], float(flipper.logit), steps)
    return torch.stack([curve, curve.flip(0)])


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
    chance = torch.Generator().manual_seed(seed)
    explainer = Explainer(frozen, layers, method_for(ranking), after_norms=True, replays=True)
    objects, ranked, curves = [], [], []
    for position, trace in traces(explainer, batch):
        for match in trace.matches:
            flipper, own = (
                Flipper(frozen, trace, match),
                attributions(ranking, trace, match, chance),
            )
            objects.append(Object.of(position, match))
            ranked.append(own)
            curves.append(
                {k: both_curves(flipper, k, v, ranking == "random", steps) for k, v in own.items()}
            )
    sizes = {name: layer.channels for name, layer in trace.attribution.layers.items()}

    def stacked(rows: Sequence[Mapping[str, Tensor]], name: str, *shape: int) -> Tensor:
        return torch.cat([torch.zeros(0, *shape), *(row[name][None].cpu() for row in rows)])

    pairs = {name: stacked(curves, name, 2, size + 1) for name, size in sizes.items()}
    return FlipCurves(
        objects,
        {name: stacked(ranked, name, size) for name, size in sizes.items()},
        {name: pair[:, 0] for name, pair in pairs.items()},
        {name: pair[:, 1] for name, pair in pairs.items()},
    )
