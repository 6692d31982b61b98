"""What the monitors need to know of a Trainer. All use of Lightning's internals is here."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import lightning.pytorch
import pytorch_lightning
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.nn.parameter import is_lazy

from ..board.record import Moment
from ..distributed import Ranks
from ..errors import SetupError
from .console import progress

_SHARDING = ("FSDPStrategy", "XLAFSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy")

if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
else:

    class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """One that both of Lightning's packages accept."""


def is_a(value: object, *class_names: str) -> bool:
    """By name, since each of Lightning's two packages has classes of its own."""
    return any(kind.__name__ in class_names for kind in type(value).__mro__)


def refuse_sharding(trainer: Trainer) -> None:
    if is_a(trainer.strategy, *_SHARDING):
        raise SetupError(
            f"conceptwatch needs the whole model on each process, and "
            f"{type(trainer.strategy).__name__} splits it. Train without the monitors, then run "
            "trainer.validate on a checkpoint with one device or with DDP."
        )


def ranks_of(trainer: Trainer) -> Ranks:
    return Ranks(trainer.global_rank, trainer.world_size, partial(progress, trainer))


def check_sigterm(trainer: Trainer) -> None:
    """Lightning only notes the signal, and acts on it between its own steps."""
    if trainer.received_sigterm:
        raise InterruptedError("SIGTERM")


def exit_for_sigterm(trainer: Trainer) -> None:
    """Between training steps Lightning exits by itself. Anywhere else it would lose the signal."""
    if trainer.state.fn != "fit" or _is_after_training(trainer):
        raise SIGTERMException


def moment_of(trainer: Trainer) -> Moment:
    """Its step is ``global_step``, as in a checkpoint's name."""
    assert trainer.state.fn is not None
    epoch = trainer.current_epoch - 1 if _is_after_training(trainer) else trainer.current_epoch
    return Moment(trainer.state.fn.value, max(0, epoch), trainer.global_step)


def checkpoint_of(trainer: Trainer) -> str | None:
    """The file that holds the present weights, if one is known."""
    if trainer.state.fn != "fit":
        return None if trainer.ckpt_path is None else str(trainer.ckpt_path)
    for callback in trainer.checkpoint_callbacks:
        if getattr(callback, "_last_global_step_saved", None) == trainer.global_step > 0:
            return getattr(callback, "_last_checkpoint_saved", "") or None
    return None


def logger_step(trainer: Trainer) -> int:
    """The step at which Lightning logs a validation of these weights."""
    step = trainer.fit_loop.epoch_loop._batches_that_stepped
    return max(0, step - 1) if _is_after_training(trainer) else step


def _is_after_training(trainer: Trainer) -> bool:
    """The monitors log outside a validation only there, when the counters have moved on."""
    return trainer.training


def is_final(trainer: Trainer) -> bool:
    """Whether no training follows, as far as the Trainer's limits tell."""
    if trainer.state.fn != "fit" or _is_after_training(trainer):
        return True
    is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    return (is_last_epoch and trainer.is_last_batch) or 0 < trainer.max_steps <= trainer.global_step


def weights_id(trainer: Trainer) -> tuple[int, bytes]:
    """It changes with each training step, and when other weights are put in."""
    module = trainer.lightning_module
    tensors = (each for each in chain(module.parameters(), module.buffers()) if not is_lazy(each))
    sums = [
        each.detach().norm().float().to(module.device)
        for each in tensors
        if each.is_floating_point()
    ]
    return trainer.global_step, torch.stack(sums).cpu().numpy().tobytes() if sums else b""


def pending_results(trainer: Trainer) -> list[dict[str, Any]]:
    """At the end of an epoch of ``validate`` or ``test``: the dicts that the call will return."""
    loop = trainer.test_loop if trainer.testing else trainer.validate_loop
    return loop._logged_outputs


def hide_from_table(trainer: Trainer, names: Collection[str]) -> None:
    """Leave these out of the table that ``validate`` or ``test`` is about to print."""
    loop: Any = trainer.test_loop if trainer.testing else trainer.validate_loop
    if not (loop.verbose and trainer.is_global_zero):
        return
    print_results = loop._print_results

    def shortened(results: list[dict[str, Any]], stage: str) -> None:
        vars(loop).pop("_print_results", None)
        print_results([{k: v for k, v in own.items() if k not in names} for own in results], stage)

    loop._print_results = shortened


def change_training_batches(trainer: Trainer, change: Callable[[Any], Any]) -> Callable[[], object]:
    """Each passes through ``change`` once it is on its device. Returns what undoes that.

    A callback's hooks could only change a batch in place, and with it a data set's own tensors.
    """
    strategy: Any = trainer.strategy
    to_device = strategy.batch_to_device

    def changed(*args: Any, **kwargs: Any) -> Any:
        batch = to_device(*args, **kwargs)
        return change(batch) if trainer.training else batch

    strategy.batch_to_device = changed
    return partial(vars(strategy).pop, "batch_to_device", None)


def step_of(trainer: Trainer) -> tuple[str, int]:
    """The name of the step that gets the batches now, and the number of its data loaders."""
    if trainer.testing:
        return "test_step", len(trainer.num_test_batches)
    return "validation_step", 1 if trainer.training else len(trainer.num_val_batches)


def validation_batches(trainer: Trainer) -> Iterator[tuple[Any, int, int]]:
    """Each batch as ``validation_step`` would get it, with its index and its loader's."""
    stage, trainer.validating = trainer.state.stage, True
    try:
        trainer.fit_loop.epoch_loop.val_loop.setup_data()
        loaders = CombinedLoader(trainer.val_dataloaders).flattened
        for index, (loader, limit) in enumerate(zip(loaders, trainer.num_val_batches, strict=True)):
            for number, batch in enumerate(
                islice(loader, None if limit == math.inf else int(limit))
            ):
                check_sigterm(trainer)
                batch = trainer.precision_plugin.convert_input(batch)
                batch = trainer.lightning_module._on_before_batch_transfer(batch, index)
                yield trainer.strategy.batch_to_device(batch, dataloader_idx=index), number, index
    finally:
        trainer.state.stage = stage
