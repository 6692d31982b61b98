"""Keeps a monitor's work within a share of the training's."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..errors import SetupError
from ..relevance.budget import Purse
from ..tracing.tape import tensors_by_key

# A forward pass, and a backward pass that takes twice as long.
_PASSES_A_TRAINING_IMAGE = 3
# Less training than this, which is 64 images of 512×512, is over in moments.
_FEWEST_PIXELS = 2**24
# The rest is saved for the last validation.
_SPENT_AT_ONCE = 0.85
# Images of varying sizes must not change the sample from one validation to the next.
_DRIFT = 0.25


def count_pixels(batch: Any) -> int:
    """Of a training batch, whatever its form: its labels have no more than its images."""
    parts = [batch]
    if isinstance(batch, Mapping | list | tuple):
        parts = list(batch.values() if isinstance(batch, Mapping) else batch)
    elif not isinstance(batch, Tensor):
        names = [*getattr(batch, "__slots__", ()), *getattr(batch, "__dict__", ())]
        parts = [getattr(batch, name, None) for name in names]

    in_columns = max(map(_pixels_in, parts), default=0)
    if isinstance(batch, list | tuple) and len(batch) > 2 and not isinstance(batch[0], Tensor):
        # It may have one entry an image, as from a collate function that changes nothing.
        layouts = {tuple(tensors_by_key(row)) for row in batch}
        if len(layouts) == 1:
            return max(in_columns, sum(map(count_pixels, batch)))
    return in_columns


def _pixels_in(part: Any) -> int:
    tensors = tensors_by_key(part).values()
    maps = [one for each in tensors for one in (each.unbind() if each.is_nested else [each])]
    return sum(
        each.numel() // max(1, min(each.shape[-3], each.shape[-1]))  # The channels, first or last.
        for each in maps
        if each.ndim > 2
    )


class Allowance:
    """Each stretch of training earns passes. What one validation overspends, the next ones lack."""

    def __init__(self, share: float | None) -> None:
        if share is not None and not (isinstance(share, int | float) and share > 0):
            raise SetupError(
                f"budget is a share of the training's work, such as 0.25, or None for no limit, "
                f"not {share!r}."
            )
        self.share = share
        self.restore({})

    def restore(self, state: Mapping[str, float]) -> None:
        self._income, self._balance = state.get("income", 0.0), state.get("balance", 0.0)
        #: The pixels that this process has trained on since the last purse.
        self.trained = state.get("trained", 0)

    def state(self) -> dict[str, float]:
        return {"income": self._income, "balance": self._balance, "trained": self.trained}

    def open(self, trained: float, image: float, is_last: bool) -> Purse:
        """``trained`` is the sum over all processes, and ``image`` the pixels of one sample."""
        self.trained = 0
        if self.share is None:
            return Purse()
        earned = self.share * _PASSES_A_TRAINING_IMAGE * max(_FEWEST_PIXELS, trained) / image
        may_be_cut_short = is_last and self._income > 0
        if not may_be_cut_short and abs(earned - self._income) > _DRIFT * self._income:
            self._income = earned
        self._balance += earned
        limit = (max if is_last else min)(_SPENT_AT_ONCE * self._income, self._balance)
        return Purse(limit, self._income)

    def close(self, purse: Purse) -> None:
        if math.isfinite(purse.steady):
            self._balance -= purse.spent
