"""Records the images of a sample's objects, in batches."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

from ..relevance.explainer import Explainer
from ..relevance.trace import Trace
from ..sampling import ObjectId, Sample, by_image
from ..tasks import Match

Result = TypeVar("Result")
#: The objects that the model found.
Matches = dict[ObjectId, Match]


def map_objects(
    explainer: Explainer,
    sample: Sample,
    objects: Iterable[ObjectId],
    work: Callable[[Trace, Matches], Result],
    description: str,
    cost: Callable[[ObjectId], int] = lambda each: 1,
) -> list[Result]:
    """``work`` on each recorded batch. Images of like ``cost`` go together, as they share rows."""
    wanted = by_image(sorted(objects))

    def run(keys: list[bytes]) -> list[Result]:
        def matched(trace: Trace) -> Result:
            found = {(keys[trace.places[m.image]], m.slot): m for m in trace.matches}
            own = (each for place in trace.places for each in wanted[keys[place]])
            return work(
                trace, {o: found[o.image, o.slot] for o in own if (o.image, o.slot) in found}
            )

        return explainer.map(matched, sample.load(keys))

    keys = sorted(wanted, key=lambda key: (sum(map(cost, wanted[key])), key))
    batches = sample.batches(keys, lambda key: key, explainer.model.images_at_once)
    return [result for own in sample.ranks.map(run, batches, description) for result in own]
