"""What ``ContextDebiasing`` did, as scalars, a picture and parts of the tab."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor

from ..batching import to_host
from ..concepts.crops import shrunk
from ..debiasing.composing import Plan
from ..debiasing.treatment import Treatment
from ..sampling.colours import Bands, colours_of
from ..sampling.sample import LARGEST_OBJECT
from ..tasks import Batch, Mask
from ..tasks.names import ClassNames
from .summaries import Summaries
from .text import tag
from .tiles import Row, Scene, sheet


def debiasing_summaries(
    treatments: Mapping[int, Treatment],
    names: ClassNames,
    latest: Sequence[tuple[Plan, Batch]],
    bands: Bands | None,
) -> Summaries:
    summaries = Summaries()
    for label, own in treatments.items():
        figures = {
            "rate": own.rate,
            "score": own.now.score,
            "false_positives": own.now.false_positives,
        }
        known = {key: value for key, value in figures.items() if not math.isnan(value)}
        summaries.scalars |= {tag("debias", key, names[label]): v for key, v in known.items()}
    summaries.scalars["debias/classes"] = sum(each.rate > 0 for each in treatments.values())
    summaries.parts["classes"] = [
        {"label": label, "state": own.state, "message": own.message(names[label])}
        | {"before": own.before._asdict(), "now": own.now._asdict()}
        for label, own in treatments.items()
    ]
    if latest:
        images = to_host([shrunk(one.images[0].float()) for _, one in latest])
        regions = [shrunk(_objects(one).to_tensor()) for _, one in latest]
        captions = [
            f"{names[p.label]} elsewhere" if p.is_elsewhere else f"without {names[p.label]}"
            for p, _ in latest
        ]
        summaries.drawings.append(partial(_add_batch, summaries, images, regions, captions, bands))
    return summaries


def _objects(one: Batch) -> Mask:
    [own] = one.annotations
    slots = (n for n, area in enumerate(own.areas) if area <= LARGEST_OBJECT * own.inside.area)
    return Mask.union(map(own.region, slots), own.size)


def _add_batch(
    summaries: Summaries,
    images: Sequence[Tensor],
    regions: Sequence[Tensor],
    captions: Sequence[str],
    bands: Bands | None,
) -> None:
    colours = colours_of(images, bands)
    photos = (
        Scene(colours(image), region).photo() for image, region in zip(images, regions, strict=True)
    )
    summaries.parts["batch"] = tiles = list(zip(photos, captions, strict=True))
    summaries.pictures["debias/batch"] = sheet([Row("Treated images, with their labels", tiles)])
