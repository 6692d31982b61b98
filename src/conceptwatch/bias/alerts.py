"""Which alerts are open, so that each is announced once when it starts and once when it clears."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from .verdict import Carrier, Verdict


class AlertState:
    """What a run knows of each class from one measurement to the next.

    Attributes:
        open: the labels whose alerts were announced and have not cleared.
        latest: the last measurement's verdicts, with its step in ``tested_at``.
    """

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.open: set[int] = set(state.get("open_alerts", ()))
        self.latest = [
            Verdict(**fields | {"concepts": tuple(Carrier(**c) for c in fields["concepts"])})
            for fields in state.get("verdicts", ())
        ]

    def state_dict(self) -> dict[str, Any]:
        return {"open_alerts": sorted(self.open), "verdicts": [*map(asdict, self.latest)]}

    def update(self, verdicts: Sequence[Verdict], step: int) -> list[Verdict]:
        """Returns those whose alerts start or clear. A class that is not testable does neither."""
        changes = [
            verdict
            for verdict in verdicts
            if verdict.status != "not testable"
            and (verdict.status == "alert") != (verdict.label in self.open)
        ]
        self.open ^= {verdict.label for verdict in changes}
        self.latest = [replace(verdict, tested_at=step) for verdict in verdicts]
        return changes


def held_open(verdict: Verdict, open_labels: Collection[int], threshold: float) -> Verdict:
    """An open alert lasts while the estimate is over the threshold, so that it does not flicker."""
    if verdict.label in open_labels and verdict.status != "alert" and verdict.reliance > threshold:
        return replace(verdict, status="alert", reason="")
    return verdict


def announcement(verdict: Verdict) -> str:
    return f"ALERT: {verdict}" if verdict.status == "alert" else f"alert cleared: {verdict}"
