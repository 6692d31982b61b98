"""Work that is shared between processes, such that a fault on one never leaves another waiting."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch.distributed
from torch import Tensor
from tqdm.auto import tqdm

from .batching import to_host

Item = TypeVar("Item")
Result = TypeVar("Result")
#: (description, total) → a context that gives a function to advance the display by some steps.
Progress = Callable[[str, int], AbstractContextManager[Callable[[int], object]]]

# After so many items each, the processes learn of one another's faults and interrupts.
_ITEMS_BETWEEN_BARRIERS = 8


@contextmanager
def terminal_progress(description: str, total: int) -> Iterator[Callable[[int], object]]:
    with tqdm(None, description, total, leave=False, dynamic_ncols=True, delay=0.5) as bar:
        yield bar.update


@dataclass(frozen=True)
class Ranks:
    """The processes of a run. All of them must call each method, in the same order."""

    rank: int = 0
    world_size: int = 1
    progress: Progress = lambda description, total: nullcontext(int)

    def gather(self, work: Callable[[], Result]) -> list[Result]:
        """Runs ``work`` here, and returns every rank's result. One rank's fault raises on all."""
        if self.world_size == 1:
            return [work()]
        try:
            outcome: Any = work()
        except InterruptedError as error:
            outcome = error
        except Exception as error:
            outcome = RuntimeError(f"rank {self.rank}: {type(error).__name__}: {error}")
        outcomes: list[Any] = [None] * self.world_size
        torch.distributed.all_gather_object(outcomes, outcome)
        for each in outcomes:
            if isinstance(each, Exception):
                raise each
        return outcomes

    def map(
        self, work: Callable[[Item], Result], items: Sequence[Item], description: str
    ) -> list[Result]:
        """The ranks take turns at the items, and each gets all results.

        Results that are tensors come back on the CPU, with one wait for the device.
        """
        size, results = self.world_size, []
        step = _ITEMS_BETWEEN_BARRIERS * size if size > 1 else max(1, len(items))

        def share(own: Sequence[Item]) -> list[Any]:
            found = []
            for item in own:
                found.append(work(item))
                advance(1)
            copies = iter(to_host([each for each in found if isinstance(each, Tensor)]))
            return [next(copies) if isinstance(each, Tensor) else each for each in found]

        with self.progress(description, len(items[self.rank :: size])) as advance:
            for start in range(0, len(items), step):
                part = items[start : start + step]
                shares = self.gather(partial(share, part[self.rank :: size]))
                results += [shares[place % size][place // size] for place in range(len(part))]
        return results
