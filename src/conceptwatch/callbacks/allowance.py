"""Keeps a monitor's work within a share of the training's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

from ..errors import SetupError
from ..relevance.budget import Purse
from ..relevance.tape import tensors_by_key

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
    batch = vars(batch) if is_dataclass(batch) else batch
    parts = list(batch.values()) if isinstance(batch, Mapping) else batch

    def pixels(part: Any) -> int:
        maps = [each for each in tensors_by_key(part).values() if each.ndim > 2]
        return sum(each.numel() // max(1, each.shape[-3]) for each in maps)

    return max(map(pixels, parts if isinstance(parts, list | tuple) else [parts]), default=0)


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
        self._counted: int | None = None

    def state(self) -> dict[str, float]:
        return {"income": self._income, "balance": self._balance}

    def open(self, trained: int, image: float, is_last: bool) -> Purse:
        """``trained`` is the pixels of this ``fit`` so far, and ``image`` those of one sample."""
        if self.share is None:
            return Purse()
        stretch = max(_FEWEST_PIXELS, trained - (self._counted or 0))
        earned = self.share * _PASSES_A_TRAINING_IMAGE * stretch / image
        # The last stretch may be cut short, and a resumed run may have seen only a part of one.
        is_partial = self._income > 0 and (is_last or self._counted is None)
        if not is_partial and abs(earned - self._income) > _DRIFT * self._income:
            self._income = earned
        self._counted, usual = trained, _SPENT_AT_ONCE * self._income
        self._balance += earned
        return Purse((max if is_last else min)(usual, self._balance), self._income)

    def close(self, purse: Purse) -> None:
        if purse.steady < float("inf"):
            self._balance -= purse.spent
