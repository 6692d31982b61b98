"""Drawing and writing, one job after another, beside the training."""

from __future__ import annotations

from collections.abc import Callable
from threading import Thread

# Not a pool, whose thread a forked process would wait for in vain.
_running: list[Thread] = []


def in_background(job: Callable[[], None]) -> None:
    earlier = _running[-1:]

    def run() -> None:
        while earlier:
            earlier.pop().join()
        job()

    thread = Thread(target=run, name="conceptwatch")
    thread.start()
    _running[:] = [thread]


def wait_for_background() -> None:
    for thread in _running:
        thread.join()
