"""Which tests a validation pays for, when it cannot pay for all."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..relevance.budget import Purse

#: In passes: scoring an image's objects, and composing and scoring a swap's two images.
SIGHTING, SWAP = 1.3, 2.3
#: The cap during training. A likely alert is followed this far even if the purse is empty.
USUAL_SWAPS = 80


@dataclass(frozen=True)
class Turns:
    """``order`` has all labels. The ``needed`` are tested in full, and the ``held`` have alerts."""

    purse: Purse
    order: Sequence[int]
    needed: Collection[int]
    held: Collection[int]
