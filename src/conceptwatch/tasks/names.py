"""Class names for tags and tables."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from ..errors import SetupError


def read_class_names(given: Iterable[str] | Mapping[int, str] | None) -> dict[int, str] | None:
    """Names by label, from a list or a dict."""
    if given is None:
        return None
    if isinstance(given, str | set | frozenset) or (
        isinstance(given, Mapping) and not all(str(key).isdecimal() for key in given)
    ):
        raise SetupError(
            f"class_names must be a list in the order of the class indices, or a dict from index "
            f"to name, not {given!r:.80}."
        )
    pairs = given.items() if isinstance(given, Mapping) else enumerate(given)
    return {int(label): str(name) for label, name in pairs}


class ClassNames:
    """A distinct, non-empty name for each label. A class with none goes by its label."""

    def __init__(self, given: Mapping[int, str] | None) -> None:
        self._names = None if given is None else dict(given)
        while self._names and (unclear := _unclear(self._names)):
            self._names |= {label: f"{self._names[label]} ({label})".strip() for label in unclear}

    def __getitem__(self, label: int) -> str:
        if self._names is None:
            return str(label)
        return self._names.get(label, f"class {label}")

    def label_of(self, name: str) -> int:
        labels = {each: label for label, each in (self._names or {}).items()}
        if name not in labels:
            known = (
                f"They are {listed([*labels])}." if labels else "The monitor has no class_names."
            )
            raise SetupError(f"No class is named {name!r}. {known}")
        return labels[name]

    def beyond(self, labels: Collection[int]) -> list[str]:
        """The given names of the other classes."""
        return [name for label, name in (self._names or {}).items() if label not in labels]

    def require(self, labels: Iterable[int]) -> None:
        if self._names is not None and (unnamed := sorted(set(labels) - self._names.keys())):
            raise SetupError(
                f"The targets have the class {unnamed[0]}, but class_names has no name for it. "
                "Give a name for every index from 0, the background included, or a dict from "
                "index to name."
            )


def listed(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def _unclear(names: Mapping[int, str]) -> list[int]:
    counts = Counter(names.values())
    return [label for label, name in names.items() if counts[name] > 1 or not name.strip()]
