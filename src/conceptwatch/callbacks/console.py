"""Lines, warnings and progress that share the terminal with the Trainer's own bar."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lightning.pytorch import Trainer

from ..board.text import printable
from ..distributed import terminal_progress


def say(trainer: Trainer, *lines: str) -> None:
    # A bar keeps itself whole as it prints, but prints nothing once it has closed.
    is_over = trainer.training and trainer.global_step > 0
    write = print if is_over else trainer.lightning_module.print
    with guard(trainer, "conceptwatch could not print"):
        for line in lines if trainer.is_global_zero else ():
            write(f"conceptwatch: {printable(line)}")


def warn(trainer: Trainer, text: str) -> None:
    if trainer.is_global_zero:
        warnings.warn(text, RuntimeWarning, stacklevel=1)


@contextmanager
def guard(trainer: Trainer, text: str) -> Iterator[None]:
    """A fault inside becomes a warning that starts with ``text``."""
    try:
        yield
    except Exception as error:
        warn(trainer, f"{text}: {type(error).__name__}: {error}")


@contextmanager
def progress(trainer: Trainer, description: str, total: int) -> Iterator[Callable[[int], object]]:
    """Gives a function that advances the display by a number of steps. A total of 0 is unknown."""
    bar = trainer.progress_bar_callback
    if bar is None or not getattr(bar, "is_enabled", True) or not trainer.is_global_zero:
        yield int
    elif (display := getattr(bar, "progress", None)) is not None:
        # Rich owns the terminal, and a second bar would tear its display.
        task = display.add_task(description, total=total or float("inf"))
        try:
            yield lambda steps: display.update(task, advance=steps)
        finally:
            display.remove_task(task)
    else:
        with terminal_progress(description, total) as advance:
            yield advance
