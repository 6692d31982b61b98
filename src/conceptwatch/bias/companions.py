"""Flipping background concepts, with and without the class that they stand for (figure 7)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..batching import joined
from ..errors import SetupError
from ..model import read_inputs
from ..relevance.explainer import Explainer, Method, map_finite
from ..relevance.flipping import Flipper
from ..relevance.trace import Trace
from ..tasks import Task


@dataclass(frozen=True, eq=False)
class FlipEffect:
    """How each object's class logit changes as the concepts are set to zero one after another.

    Both tensors are objects × concepts: column ``i`` has the first ``i + 1`` concepts flipped.
    """

    with_companion: Tensor
    without_companion: Tensor


def flip_concepts(
    model: nn.Module,
    images: Any,
    targets: Any,
    layer: str,
    concepts: Sequence[int],
    *,
    label: int,
    companion: int,
    task: Task | None = None,
) -> FlipEffect:
    """Check that concepts stand for a co-occurring class (section 4.2.3).

    If they do, flipping them lowers the logit of the objects of ``label`` in images that also
    have a labelled ``companion``, and not in the others. The first arguments are as in ``explain``.
    """
    frozen, batch = read_inputs(model, images, targets, task)
    explainer = Explainer(frozen, [layer], Method.of("gradient"), replays=True)

    def work(trace: Trace) -> dict[bool, Tensor]:
        layers = trace.attribution.layers
        if layer not in layers:
            raise SetupError(f"{layer!r} stands for the layers {[*layers]}. Name one of them.")
        channels = range(layers[layer].channels)
        if not len(concepts) or not all(int(concept) in channels for concept in concepts):
            raise SetupError(
                f"The concepts of {layer!r} are the numbers 0 to {channels[-1]}, not {concepts}."
            )
        kept = (torch.as_tensor(concepts)[:, None].cpu() == torch.tensor(channels)).cumsum(0) == 0
        matches, changes = [m for m in trace.matches if m.label == label], torch.zeros(0, len(kept))
        if matches:
            flipper, owners = (
                Flipper(frozen, trace, matches),
                sorted([*range(len(matches))] * len(kept)),
            )
            logits = flipper.flipped(layer, owners, kept.repeat(len(matches), 1))
            changes = (logits.view(len(matches), -1) - flipper.logits[:, None]).cpu()
        has_it = [companion in trace.annotations[match.image].labels for match in matches]
        return {side: changes[torch.tensor(has_it) == side] for side in (True, False)}

    sides = joined(map_finite(explainer, work, batch))
    return FlipEffect(sides[True], sides[False])
