"""What all monitors share: Lightning's hooks, and the arguments that say what to watch."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import lightning.pytorch as lightning
import pytorch_lightning

from ..board.page import Page
from ..errors import SetupError
from ..relevance.budget import Purse
from ..relevance.forward import Subject
from ..relevance.study import Job, Outcome, Study
from ..tasks import Sample, Task
from ..tasks.infer import check_task
from ..tasks.names import ClassNames, read_class_names
from .allowance import Allowance
from .network import own_layers, refuse_sharding
from .outlet import Outlet, say
from .team import Team

_STATE_VERSION = 2


class Monitor(lightning.Callback, pytorch_lightning.Callback, ABC):  # type: ignore[misc]
    """Collects samples during a validation and measures at its end.

    A mistake in the set-up raises on the first batch. After that, a fault costs one validation's
    figures and never the run. The first monitor of a ``Team`` drives it.
    """

    #: Its name under ``cost/``.
    key: str
    #: How the tags of its other scalars start.
    prefixes: tuple[str, ...]
    #: Whether it repays a debt by doing less, and not by leaving out a validation.
    takes_turns = False

    def __init__(
        self,
        class_names: Iterable[str] | Mapping[int, str] | None,
        model: str | None,
        task: Task | None,
        layers: str | Sequence[str] | None,
        every_n_epochs: int,
        budget: float | None,
    ) -> None:
        check_task(task)
        require_counts(every_n_epochs=every_n_epochs)
        self._every_n_epochs = every_n_epochs
        if model is not None and not isinstance(model, str):
            raise SetupError('model= takes the name of a submodule, such as model="net".')
        self._class_names, self._model, self._task = read_class_names(class_names), model, task
        self._given_layers = [layers] if isinstance(layers, str) else layers
        self._layers: Sequence[str] | None = None
        self._announced: Sequence[str] | None = None
        self._memory_gb: float | None = None
        self._outlet = Outlet(type(self).__name__, self.key, self.prefixes)
        self._allowance, self._purse = Allowance(budget), Purse()
        self._followed: set[str] = set()
        self._team: Team

    @abstractmethod
    def _objects_needed(self, trainer: Any) -> int:
        """How many objects of each class the bank should keep."""

    @abstractmethod
    def _check(self, subject: Subject, task: Task, sample: Sample) -> Sequence[str]:
        """Try the set-up on one sample, settle ``_layers``, and return their full names."""

    def _job(self, study: Study, names: ClassNames) -> Job | None:
        """What it wants of the recorded passes."""
        return None

    @abstractmethod
    def _measure(self, trainer: Any, study: Study, names: ClassNames, outcome: Outcome) -> Page:
        """Called on every rank with the outcome of ``_job``. It gives the same page on each."""

    def _forget(self) -> None:
        """Drop the last validation's results."""

    def _published(self, trainer: Any) -> None:
        """Called after the page was logged."""

    def _restore(self, state: Mapping[str, Any]) -> None:
        """An empty state starts a new run."""
        self._allowance.restore(state.get("allowance", {}))

    def _fund(self, trainer: Any, trained: float, image: float) -> bool:
        """Whether it can pay for this validation. The numbers are as in ``Allowance.open``."""
        self._purse, self._followed = Purse(), self._outlet.followed(trainer)
        if trainer.state.fn == "fit":
            self._purse = self._allowance.open(trained, image, is_final(trainer))
        return self.takes_turns or self._purse.limit > 0 or bool(self._followed)

    def _is_due(self, trainer: Any) -> bool:
        is_turn = (trainer.current_epoch + 1) % self._every_n_epochs == 0
        return is_turn or trainer.sanity_checking or is_last_epoch(trainer)

    def _prepare(self, pl_module: Any, subject: Subject, task: Task, sample: Sample) -> None:
        self._layers = self._own_layers(pl_module)
        watched = self._check(subject, task, sample)
        if watched and watched != self._announced:
            self._announced = watched
            say(pl_module, f"{type(self).__name__} is watching the layers {', '.join(watched)}")

    def _own_layers(self, pl_module: Any) -> Sequence[str] | None:
        network = self._team.network(pl_module)
        given = self._given_layers
        return None if given is None else own_layers(pl_module, network, given)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        monitors = [callback for callback in trainer.callbacks if isinstance(callback, Monitor)]
        if sum(monitor.key == self.key for monitor in monitors) > 1:
            raise SetupError(
                f"The Trainer has two {type(self).__name__}s, which would log under the same tags. "
                "Keep one."
            )
        if stage != "predict":
            refuse_sharding(trainer.strategy)
        if self is monitors[0]:
            Team.form(monitors)
            # Weight averaging puts the raw weights back in the hook in which we measure.
            trainer.callbacks = sorted(trainer.callbacks, key=lambda c: not isinstance(c, Monitor))
        self._outlet.prepare(trainer, self._every_n_epochs)
        # A checkpoint's state is loaded after this.
        self._restore(self.state_dict() if trainer.global_step else {})

    def state_dict(self) -> dict[str, Any]:
        return {"format_version": _STATE_VERSION, "allowance": self._allowance.state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Version 1 has only the open alerts. What a state lacks starts afresh."""
        self._restore(state_dict)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._own_layers(pl_module)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any) -> None:
        if not self._leads:
            return
        self._team.count(batch)
        if not trainer.num_sanity_val_steps and trainer.enable_validation:
            self._team.check_on_training_batch(pl_module, batch)

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._leads:
            self._team.begin(trainer)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._leads:
            self._team.collect(trainer, pl_module, batch)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._leads and not trainer.sanity_checking:
            self._team.measure(trainer, pl_module)

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_start = on_validation_batch_start
    on_test_epoch_end = on_validation_epoch_end

    @property
    def _leads(self) -> bool:
        return self._team.members[0] is self


def is_last_epoch(trainer: Any) -> bool:
    """As far as the Trainer's limits tell. Outside ``fit`` there is only one."""
    if trainer.state.fn != "fit" or trainer.current_epoch + 1 == trainer.max_epochs:
        return True
    an_epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
    return 0 < trainer.max_steps < trainer.global_step + (an_epoch if an_epoch < math.inf else 1)


def is_final(trainer: Any) -> bool:
    """Whether no training follows, so that this validation is worth more effort."""
    return is_last_epoch(trainer) and (trainer.state.fn != "fit" or trainer.is_last_batch)


def require_counts_if_given(**counts: int | None) -> None:
    require_counts(**{name: count for name, count in counts.items() if count is not None})


def require_counts(**counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, int) or count < 1:
            raise SetupError(f"{name} must be a whole number of at least 1, not {count!r}.")
