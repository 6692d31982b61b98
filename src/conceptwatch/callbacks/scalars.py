"""A monitor's scalars among the Trainer's own, where other callbacks and the user read them."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer

from ..errors import SetupError
from .trainer import hide_from_table, is_a, pending_results

_HEADLINES = re.compile("bias/[^/]*|faithfulness/margin|camiou/[^/]*/fg")


class TrainerScalars:
    """``prefixes`` are how the monitor's tags start.

    ``self.log`` is not used: it cannot be called after training, keeps a value that is no longer
    measured, gives all loggers one name, and lets a logger's fault end the run.
    """

    def __init__(self, prefixes: tuple[str, ...]) -> None:
        self._prefixes = prefixes
        self._values: dict[str, float] = {}
        self._results: list[dict[str, Any]] = []

    def prepare_early_stopping(self, trainer: Trainer, every_n_epochs: int) -> None:
        for callback in self._followers(trainer):
            if is_a(callback, "EarlyStopping"):
                # Our NaN means "not measured", which must not end the training as a NaN loss would.
                callback.check_finite = False
                if every_n_epochs > max(1, callback.patience):
                    raise SetupError(
                        f"EarlyStopping would run out of patience before {callback.monitor} is "
                        f"measured again. Raise patience to every_n_epochs, {every_n_epochs}."
                    )

    def are_depended_on(self, trainer: Trainer) -> bool:
        """Whether something monitors one of them, or has one in a checkpoint's file name."""
        names = [str(getattr(each, "filename", "")) for each in trainer.checkpoint_callbacks]
        is_named = any("{" + prefix in name for name in names for prefix in self._prefixes)
        return is_named or bool(self._followers(trainer))

    def replace(self, trainer: Trainer, scalars: Mapping[str, float]) -> list[str]:
        """Returns the monitored names that are absent. They get NaN, so that no callback fails."""
        absent = sorted({each.monitor for each in self._followers(trainer)} - scalars.keys())
        values = {name: float(v) for name, v in scalars.items()} | dict.fromkeys(absent, math.nan)
        # Lightning compares a checkpoint's score with others on the module's device.
        numbers = torch.tensor(list(values.values()), device=trainer.lightning_module.device)
        for metrics in (trainer.callback_metrics, trainer.logged_metrics):
            for name in self._values:
                metrics.pop(name, None)
            metrics.update(zip(values, numbers, strict=True))
        self._values = values
        if trainer.state.fn != "fit":
            self._results = pending_results(trainer)
        return absent

    def add_to_results(self, trainer: Trainer) -> None:
        """For what ``validate`` or ``test`` returns. Call it once Lightning has logged its own."""
        for results in self._results:
            results.update({name: torch.tensor(value) for name, value in self._values.items()})
        self._results = []
        hide_from_table(trainer, {name for name in self._values if not _HEADLINES.fullmatch(name)})

    def _followers(self, trainer: Any) -> list[Any]:
        """The checkpoints, early stoppers and schedulers that monitor one of them."""
        everyone = [*trainer.callbacks, *trainer.lr_scheduler_configs]
        named = [(each, getattr(each, "monitor", None)) for each in everyone]
        return [c for c, name in named if isinstance(name, str) and name.startswith(self._prefixes)]
