"""Decides by the clock whether a validation is measured. It never changes what is measured."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter

from ..errors import SetupError

#: In seconds. It pays for the measurements of a short run.
STARTING_CREDIT = 60.0


class Budget:
    """Earns a ``share`` of the training's time, and pays for measurements. None is no limit."""

    def __init__(self, share: float | None) -> None:
        if share is not None and not (isinstance(share, int | float) and share > 0):
            raise SetupError(
                f"budget is a share of the training's time, such as 0.1, or None for no limit, "
                f"not {share!r}."
            )
        self.share = share
        self._training_since: float | None = None
        self._spent = 0.0
        self.load_state_dict({})

    def state_dict(self) -> dict[str, float]:
        return {"balance": self._balance, "last_cost": self._last_cost}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self._balance = state.get("balance", STARTING_CREDIT)
        self._last_cost = state.get("last_cost", 0.0)

    @property
    def is_affordable(self) -> bool:
        """Whether the balance pays for a measurement like the last. The first always is."""
        return self.share is None or not self._last_cost or self._balance >= self._last_cost

    def start_earning(self) -> None:
        self._training_since = perf_counter()

    def stop_earning(self) -> None:
        if self._training_since is not None and self.share is not None:
            self._balance += self.share * (perf_counter() - self._training_since)
        self._training_since = None

    @contextmanager
    def spending(self) -> Iterator[None]:
        """The time inside counts toward the present measurement."""
        started = perf_counter()
        try:
            yield
        finally:
            self._spent += perf_counter() - started

    @property
    def spent(self) -> float:
        """On the present measurement so far, in seconds."""
        return self._spent

    def settle(self, is_charged: bool) -> None:
        """End the present measurement. Only those during training are charged."""
        if is_charged:
            self._balance, self._last_cost = self._balance - self._spent, self._spent
        self._spent = 0.0
