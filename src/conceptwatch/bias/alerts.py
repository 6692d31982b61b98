"""Which alerts are open, so that each is announced once when it starts and once when it clears."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from .decision import WITHOUT_ALERT
from .verdict import Carrier, Verdict


class AlertState:
    """What a run knows of each class from one measurement to the next.

    Attributes:
        open: the keys of the verdicts whose alerts were announced and have not cleared.
        latest: the last measurement's verdicts, with its step in ``tested_at``.
    """

    def __init__(self, state: Mapping[str, Any]) -> None:
        # Formats 1 and 2 have labels alone.
        keys = ((0, key) if isinstance(key, int) else key for key in state.get("open_alerts", ()))
        self.open: set[tuple[int, int]] = {(loader, label) for loader, label in keys}
        self.latest = [
            Verdict(**fields | {"concepts": tuple(Carrier(**c) for c in fields["concepts"])})
            for fields in state.get("verdicts", ())
        ]

    def state_dict(self) -> dict[str, Any]:
        return {"open_alerts": sorted(self.open), "verdicts": [*map(asdict, self.latest)]}

    def dated(self, verdicts: Sequence[Verdict], epoch: int) -> list[Verdict]:
        """With the epoch in which each open alert started."""
        starts = {each.key: each.since for each in self.latest if each.key in self.open}
        return [
            replace(each, since=starts.get(each.key, epoch))
            if each.status == "alert" or (each.key in self.open and each.status != "clean")
            else each
            for each in verdicts
        ]

    def changes(self, verdicts: Sequence[Verdict]) -> list[Verdict]:
        """Those whose alerts start or clear. Only a clean verdict clears one."""
        return [v for v in verdicts if v.status == ("clean" if v.key in self.open else "alert")]

    def update(self, verdicts: Sequence[Verdict], step: int) -> list[Verdict]:
        """Returns the ``changes``."""
        changes = self.changes(verdicts)
        self.open ^= {verdict.key for verdict in changes}
        self.latest = [replace(verdict, tested_at=step) for verdict in verdicts]
        return changes


def held_open(verdict: Verdict, open_keys: Collection[object], threshold: float) -> Verdict:
    """An open alert lasts while an estimate is over the threshold, so that it does not flicker."""
    has_phantom = verdict.phantom > threshold
    is_over = has_phantom or (verdict.reliance > threshold and verdict.test not in WITHOUT_ALERT)
    if verdict.key in open_keys and verdict.status != "alert" and is_over:
        return replace(
            verdict, status="alert", reason="", objects_needed=None, has_phantom=has_phantom
        )
    return verdict


def announcement(verdict: Verdict) -> str:
    return f"ALERT: {verdict}" if verdict.status == "alert" else f"alert cleared: {verdict}"
