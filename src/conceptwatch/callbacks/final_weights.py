"""The measurement at the end of ``fit``, and the order in which the callbacks run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningModule, Trainer

from ..isolation import isolated
from ..module_state import evaluating
from .trainer import Callback, ranks_of, validation_batches

if TYPE_CHECKING:
    from .monitor import Monitor


class FinalWeights(Callback):
    """However ``fit`` ends, has each monitor measure the weights that it ends with."""

    def __init__(self, monitors: Sequence[Monitor]) -> None:
        self._monitors = monitors

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for monitor in self._monitors:
            monitor.accept_raw_weights(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        monitors = self._monitors if trainer.enable_validation else []
        due = [monitor for monitor in monitors if not monitor.has_measured(trainer)]
        for monitor in due:
            monitor.begin()
        # One for each sample. No step runs now, so one that may prepare images is tried out.
        owners = {each.collector: each for each in due}
        tried = {c: any(ranks_of(trainer).gather(c.reader.may_prepare)) for c in owners}
        try:
            with isolated(pl_module.device, exact=False), evaluating(pl_module.modules()):
                for batch in validation_batches(trainer) if due else ():
                    steps = {c: owner.step_for(trainer, *batch) for c, owner in owners.items()}
                    for collector in filter(tried.get, owners):
                        steps[collector].try_out(pl_module.device)
                    for monitor in due:
                        monitor.collect(trainer, steps[monitor.collector])
        except Exception as error:
            for monitor in due:
                monitor.collector.fail(error)
        for monitor in due:
            monitor.finish(trainer)
        for monitor in monitors:
            monitor.write_page(trainer)
            monitor.sum_up(trainer)


def order_callbacks(trainer: Any, monitors: Sequence[Monitor]) -> None:
    """Monitors measure a validation before all other callbacks, and the final weights after them.

    Weight averaging takes its weights out as a validation ends, and puts them in as ``fit`` ends.
    """
    others = [
        each
        for each in trainer.callbacks
        if each not in monitors and not isinstance(each, FinalWeights)
    ]
    trainer.callbacks = [*monitors, *others, FinalWeights(monitors)]
