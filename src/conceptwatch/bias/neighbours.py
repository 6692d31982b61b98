"""Which classes lie around an object."""

from __future__ import annotations

from ..tasks import Annotation, Mask
from .swaps import widen

#: As a share of the image's longer side.
NEARBY = 0.05


def surroundings(
    annotation: Annotation, region: Mask, erased: Mask | None = None
) -> dict[int, float]:
    """Each labelled class's share of the pixels near ``region``, other than the ``erased``."""
    near = widen(region, NEARBY) - (region if erased is None else region | erased)
    return {
        label: (annotation.region_of([label]) & near).area / max(1, near.area)
        for label in sorted(set(annotation.labels))
    }
