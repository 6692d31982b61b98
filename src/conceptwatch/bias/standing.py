"""What is known of each class from one validation to the next."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from .alerts import changes
from .verdict import Carrier, Verdict


class Standing:
    """``open`` has the labels whose alerts were announced and have not cleared."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.open: set[int] = set(state.get("open_alerts", ()))
        self._latest: dict[int, Verdict] = {}
        for fields in state.get("verdicts", ()):
            concepts = tuple(Carrier(**each) for each in fields["concepts"])
            self._latest[fields["label"]] = Verdict(**fields | {"concepts": concepts})

    def state(self) -> dict[str, Any]:
        return {"open_alerts": sorted(self.open), "verdicts": [*map(asdict, self._latest.values())]}

    def longest_waiting(self, labels: Iterable[int]) -> list[int]:
        steps = {label: verdict.tested_at or 0 for label, verdict in self._latest.items()}
        return sorted(labels, key=lambda label: (steps.get(label, -1), label))

    def unconfirmed(self) -> set[int]:
        """Open alerts of which nothing else is known, as after an early checkpoint."""
        return self.open - self._latest.keys()

    def completed(self, fresh: Sequence[Verdict], waiting: Sequence[Verdict]) -> list[Verdict]:
        """All classes in order. Those that wait keep their latest verdict, if they have one."""
        kept = [replace(self._latest.get(each.label, each), name=each.name) for each in waiting]
        return sorted([*fresh, *kept], key=lambda verdict: verdict.label)

    def remember(self, fresh: Sequence[Verdict], step: int) -> None:
        self.open ^= {verdict.label for verdict in changes(fresh, self.open)}
        self._latest |= {verdict.label: replace(verdict, tested_at=step) for verdict in fresh}
