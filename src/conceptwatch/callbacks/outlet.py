"""A monitor's way out: to Lightning's metrics, the console and the loggers."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import lightning.pytorch as lightning
import pytorch_lightning

from ..board.page import Page
from ..board.record import Moment
from ..board.text import printable
from ..errors import SetupError
from .loggers import deliver

_STOPPERS = (lightning.callbacks.EarlyStopping, pytorch_lightning.callbacks.EarlyStopping)


def say(pl_module: Any, line: str) -> None:
    """Through the progress bar, which stays whole."""
    pl_module.print(f"conceptwatch: {printable(line)}")


def moment_of(trainer: Any) -> Moment:
    return Moment(trainer.state.fn.value, trainer.current_epoch, trainer.global_step)


class Outlet:
    """``prefixes`` are how the tags of the monitor's scalars start."""

    def __init__(self, owner: str, key: str, prefixes: tuple[str, ...]) -> None:
        self._owner, self._key, self._prefixes = owner, key, (*prefixes, f"cost/{key}/")
        self._is_first = True
        self._logged: list[str] = []
        self._said: list[str] = []
        self.failure: str | None = None

    def prepare(self, trainer: Any, every_n_epochs: int) -> None:
        self._is_first, self._said = True, []
        # Our NaN means "not measured", which must not end the training as a NaN loss would.
        for callback in self._followers(trainer):
            if isinstance(callback, _STOPPERS):
                callback.check_finite = False
                if every_n_epochs > max(1, callback.patience):
                    raise SetupError(
                        f"EarlyStopping would run out of patience before {callback.monitor} is "
                        f"measured again. Raise patience to every_n_epochs, {every_n_epochs}."
                    )

    def withdraw(self, trainer: Any) -> None:
        """Lightning would otherwise go on showing an earlier value for what is now absent."""
        for name in self._logged:
            for metrics in (trainer.callback_metrics, trainer.logged_metrics):
                metrics.pop(name, None)
        self._logged, self.failure = [], None

    def publish(self, trainer: Any, pl_module: Any, page: Page) -> None:
        absent = self.log(trainer, pl_module, page.scalars)
        lines = page.lines + [
            f"{name}, which a callback monitors, was not measured and is logged as NaN"
            for name in absent
        ]
        self.tell(trainer, *page.news, *(line for line in lines if line not in self._said))
        self._said = lines
        for logger in trainer.loggers if trainer.is_global_zero else ():
            with self.guard(trainer, f"write its pictures to the {type(logger).__name__}"):
                deliver(logger, page, self._key, moment_of(trainer), self._is_first)
        self._is_first = False

    def tell(self, trainer: Any, *lines: str) -> None:
        with self.guard(trainer, "print"):
            for line in lines:
                say(trainer.lightning_module, line)

    def fail(self, trainer: Any, pl_module: Any, error: Exception) -> None:
        self.failure = f"{type(error).__name__}: {error}"
        self.log(trainer, pl_module, {})
        self._warn(trainer, f"lost the figures of step {trainer.global_step}: {self.failure}")

    @contextmanager
    def guard(self, trainer: Any, doing: str) -> Iterator[None]:
        """A fault in one way out closes no other."""
        try:
            yield
        except Exception as error:
            self._warn(trainer, f"could not {doing}: {type(error).__name__}: {error}")

    def followed(self, trainer: Any) -> set[str]:
        return {each.monitor for each in self._followers(trainer)}

    def _followers(self, trainer: Any) -> list[Any]:
        """The checkpoints, early stoppers and schedulers that monitor one of our scalars."""
        everyone = [*trainer.callbacks, *trainer.lr_scheduler_configs]
        named = [(each, getattr(each, "monitor", None)) for each in everyone]
        return [c for c, name in named if isinstance(name, str) and name.startswith(self._prefixes)]

    def log(self, trainer: Any, pl_module: Any, scalars: Mapping[str, float]) -> list[str]:
        """Returns the monitored names that are absent. They would crash their callback."""
        absent = sorted(self.followed(trainer) - scalars.keys())
        values = {**scalars, **dict.fromkeys(absent, math.nan)}
        self._logged = list(values)
        for name, value in values.items():
            pl_module.log(name, float(value), batch_size=1, sync_dist=True)
        return absent

    def _warn(self, trainer: Any, text: str) -> None:
        if trainer.is_global_zero:
            warnings.warn(f"{self._owner} {text}", RuntimeWarning, stacklevel=1)
