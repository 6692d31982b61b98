"""What all monitors share: Lightning's hooks, from the first batch to the loggers."""

from __future__ import annotations

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import nn

from ..bias.report import write_file
from ..board.page import Page
from ..board.summaries import Summaries
from ..board.text import tag
from ..errors import SetupError, require_counts
from ..isolation import isolated, private_random_state
from ..model import FrozenModel
from ..module_state import evaluating
from ..network import Layers, find_network, own_layers
from ..sampling import Sample
from ..sampling.collector import MEMORY_GB, Collector, Groups
from ..sampling.colours import Bands, check_bands
from ..sampling.step import Step
from ..tasks import Batch, Task
from ..tasks.infer import check_task
from ..tasks.names import read_class_names
from ..tasks.numbering import NumberingError
from .background import wait_for_background
from .budget import Budget
from .console import guard, say, warn
from .loggers import log_summaries, new_report_path, upload_report
from .scalars import TrainerScalars
from .trainer import (
    Callback,
    check_sigterm,
    checkpoint_of,
    exit_for_sigterm,
    is_final,
    ranks_of,
    refuse_sharding,
    step_of,
    validation_batches,
    weights_id,
)

STATE_VERSION = 4


class Monitor(Callback, ABC):
    """Samples a validation's images, measures at its end, and logs the result.

    A mistake in the set-up raises before the first training step. After that, a fault costs one
    measurement and never the run.

    Attributes:
        watched: the model, task and class names that it was given.
        collector: holds the sample. Monitors that watch the same thing share one.
        memory_gb: the most memory for the sample, if it sets one.
        groups: which of the sample's images belong together, if it says so.
        bands: the channels that pictures show, if it says so.
        page: what all monitors of the run have shown.
        html_path: where that was written.
    """

    #: Its name under ``cost/``.
    key: str
    #: How the tags of its other scalars start.
    prefixes: tuple[str, ...]

    def __init__(
        self,
        class_names: Iterable[str] | Mapping[int, str] | None,
        model: str | None,
        task: Task | None,
        layers: Layers,
        every_n_epochs: int,
        budget: float | None,
    ) -> None:
        check_task(task)
        require_counts(every_n_epochs=every_n_epochs)
        if model is not None and not isinstance(model, str):
            raise SetupError('model= takes the name of a submodule, such as model="net".')
        self.watched = model, task, read_class_names(class_names)
        self.collector = Collector(None, None)
        self.memory_gb: float | None = None
        self.groups: Groups | None = None
        self.bands: Bands | None = None
        self._given_layers = [layers] if isinstance(layers, str) else layers
        self._every_n_epochs, self._budget = every_n_epochs, Budget(budget)
        self._scalars = TrainerScalars((*self.prefixes, f"cost/{self.key}/"))
        self._name = type(self).__name__
        self._announced: Sequence[str] = ()
        self.report_path: str | None = None
        self.html_path: str | None = None
        self._start_run([self])
        self._forget()

    def _start_run(self, monitors: Sequence[Monitor]) -> None:
        self._network_name, task, class_names = _completed(self, monitors)
        first = next(m for m in monitors if _completed(m, monitors) == _completed(self, monitors))
        self.collector = Collector(task, class_names) if first is self else first.collector
        self.collector.groups = self.collector.groups or self.groups
        self._bands = self.bands or next(filter(None, (m.bands for m in monitors)), None)
        self._memory_gb = min(filter(None, (m.memory_gb for m in monitors)), default=MEMORY_GB)
        self._layers: Layers = None
        self.page: Page = Page() if monitors[0] is self else monitors[0].page
        self._is_checked = self._is_due = self._has_skipped = False
        self._setup_error: Exception | None = None
        self._failure: str | None = None
        self._measured_weights: list[tuple[int, bytes]] = []
        self._said: list[str] = []

    # What each kind of monitor defines.

    @property
    @abstractmethod
    def sampled_per_class(self) -> int:
        """How many objects of each class the sample has to hold."""

    @abstractmethod
    def _check(
        self, model: FrozenModel, one: Batch, layers: Layers
    ) -> tuple[Layers, Sequence[str]]:
        """Try the set-up on one image. Returns the layers to use, and their full names."""

    @abstractmethod
    def _measure(self, trainer: Trainer, model: FrozenModel, sample: Sample) -> Summaries:
        """Called on every rank, and gives the same result on each."""

    @abstractmethod
    def _forget(self) -> None:
        """Drop the last measurement's results."""

    def _skip(self) -> None:
        """Called in place of a measurement."""

    def _after_logging(self, trainer: Trainer) -> None:
        """Called once a measurement has reached the loggers."""

    def sum_up(self, trainer: Trainer) -> None:
        """Called at the end of ``fit``, ``validate`` and ``test``."""

    # Lightning's hooks, in the order of a run.

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        monitors = _monitors_of(trainer)
        if sum(monitor.key == self.key for monitor in monitors) > 1:
            raise SetupError(
                f"The Trainer has two {self._name}s, which would log under the same tags. Keep one."
            )
        if stage != "predict":
            refuse_sharding(trainer)
        self._start_run(monitors)
        if stage != "predict":
            self._forget()
        self._scalars.prepare_early_stopping(trainer, self._every_n_epochs)
        _order_callbacks(trainer)
        # A checkpoint's state is loaded after this.
        self.load_state_dict(self.state_dict() if trainer.global_step else {})

    def state_dict(self) -> dict[str, Any]:
        return {"format_version": STATE_VERSION, "budget": self._budget.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """What a state lacks starts afresh. Formats 1 and 2 have no budget in seconds."""
        self._budget.load_state_dict(state_dict.get("budget", {}))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        own_layers(pl_module, find_network(pl_module, self._network_name), self._given_layers)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._budget.start_earning()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if not (trainer.num_sanity_val_steps or trainer.global_step) and trainer.enable_validation:
            self.check_training_batch(trainer, batch)

    def check_training_batch(self, trainer: Trainer, batch: Any) -> None:
        """Tries the set-up where no sanity check has."""
        step = self.step_for(trainer, batch, 0, 0)
        try:
            with suppress(SetupError):
                return self._check_setup(trainer, step)
            # The network may need its images prepared.
            step = self.step_for(trainer, batch, 0, 0)
            step.try_out(trainer.lightning_module.device)
            self._check_setup(trainer, step)
        except SetupError as error:
            raise type(error)(
                f"{error}\n(This was a training batch, as the sanity check is off. If validation "
                "batches differ, set num_sanity_val_steps=1.)"
            ) from error

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._budget.stop_earning()
        if not trainer.sanity_checking and self._wants_validation(trainer):
            self.begin()

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._is_due or _is_first_sanity_check(trainer):
            with self._budget.spending():
                step = self.step_for(trainer, batch, batch_idx, dataloader_idx)
                self.collector.watch(step, pl_module.device)

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any
    ) -> None:
        if (step := self.collector.step) is None:
            return
        step.stop()
        if self._is_due:
            self.collect(trainer, step)
        elif _is_first_sanity_check(trainer):
            self._check_setup(trainer, step)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.collector.stop_watching()
        if self._is_due:
            self.finish(trainer)
        elif not trainer.sanity_checking:
            self._scalars.replace(trainer, {})
            self._skip()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":
            self._budget.start_earning()
        else:
            self._scalars.add_to_results(trainer)
            self.write_page(trainer)
            self.sum_up(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.collector.stop_watching()
        self.collector.close()
        wait_for_background()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        wait_for_background()

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    # The steps of one measurement.

    def begin(self) -> None:
        # Pictures that are still being drawn would pile up.
        with self._budget.spending():
            wait_for_background()
        self._is_due, self._setup_error = True, None
        self.collector.request(self, self.sampled_per_class, self._memory_gb)

    def collect(self, trainer: Trainer, step: Step) -> None:
        with self._budget.spending():
            try:
                if self._setup_error is None:
                    self._check_setup(trainer, step)
            except Exception as error:
                # In fit, training has begun or was resumed, and must go on.
                if trainer.state.fn != "fit":
                    raise
                self._setup_error = error
            self.collector.add(step, trainer.lightning_module.device)

    def finish(self, trainer: Trainer) -> None:
        self._forget()
        with private_random_state(trainer.lightning_module.device):
            with self._budget.spending():
                summaries = self._try_to_measure(trainer)
            with self._budget.spending():
                self._publish(trainer, summaries)
        self._budget.settle(is_charged=trainer.state.fn == "fit")
        self._is_due, self._setup_error = False, None

    def write_page(self, trainer: Trainer) -> None:
        """The first monitor writes it for all, beside the last report if there is one."""
        wait_for_background()
        monitors = _monitors_of(trainer)
        if self is not monitors[0] or not self.page:
            return
        with guard(trainer, "conceptwatch could not write its HTML file"):
            report = next(filter(None, (each.report_path for each in monitors)), None)
            path = f"{posixpath.splitext(report or new_report_path(trainer))[0]}.html"
            write_file(path, self.page.html(checkpoint_of(trainer)))
            upload_report(trainer, path)
            for each in monitors:
                each.html_path = path
            say(trainer, f"the figures and pictures are in {path}")

    def accept_raw_weights(self, trainer: Trainer) -> None:
        """After a validation of averaged weights, the raw ones need no measurement of their own."""
        if self._measured_weights and self._measured_weights[0][0] == trainer.global_step:
            self._measured_weights.append(weights_id(trainer))

    def has_measured(self, trainer: Trainer) -> bool:
        """Whether its last measurement was of the weights that the model has now."""
        return trainer.strategy.broadcast(weights_id(trainer) in self._measured_weights)

    def _wants_validation(self, trainer: Trainer) -> bool:
        if is_final(trainer):
            return True
        if (trainer.current_epoch + 1) % self._every_n_epochs:
            return False
        # What others act on never depends on the clock. For the rest, rank 0's clock decides.
        if self._is_depended_on(trainer):
            return True
        is_affordable = trainer.strategy.broadcast(self._budget.is_affordable)
        if not is_affordable and not self._has_skipped:
            self._has_skipped = True
            say(trainer, f"{self._name} skips some validations to keep to its budget")
        return is_affordable

    def _is_depended_on(self, trainer: Trainer) -> bool:
        return self._scalars.are_depended_on(trainer)

    def _frozen_model(self, trainer: Trainer) -> FrozenModel:
        module, task = trainer.lightning_module, self.collector.reader.task
        assert task is not None
        return FrozenModel(
            find_network(module, self._network_name),
            task,
            module.device,
            trainer.precision_plugin.forward_context,
            partial(check_sigterm, trainer),
        )

    def step_for(self, trainer: Trainer, batch: Any, batch_idx: int, dataloader_idx: int) -> Step:
        module, (name, loaders) = trainer.lightning_module, step_of(trainer)
        network = find_network(module, self._network_name)
        return Step(module, network, name, batch, batch_idx, dataloader_idx, loaders)

    def _check_setup(self, trainer: Trainer, step: Step) -> None:
        module, network = trainer.lightning_module, step.network
        if self._is_checked and not trainer.sanity_checking:
            return
        # A lazy module must get its weights from the user's own first pass and random state.
        if not trainer.global_step and any(map(nn.parameter.is_lazy, network.parameters())):
            return
        with isolated(module.device, exact=False):
            if (one := self.collector.check(step, module.device, trainer.training)) is None:
                return
            if self._is_checked:
                return
            check_bands(self._bands, len(one.images[0]))
            layers = own_layers(module, network, self._given_layers)
            self._layers, names = self._check(self._frozen_model(trainer), one, layers)
        self._is_checked = True
        if names and names != self._announced:
            self._announced = names
            say(trainer, f"{self._name} is watching the layers {', '.join(names)}")

    def _try_to_measure(self, trainer: Trainer) -> Summaries | None:
        ranks, device, models = ranks_of(trainer), trainer.lightning_module.device, []

        def own_layers_if_checked() -> list[Layers]:
            if self._setup_error is not None:
                raise self._setup_error
            return [self._layers] if self._is_checked else []

        self._failure = None
        try:
            with isolated(device, exact=False):
                known = [layers for own in ranks.gather(own_layers_if_checked) for layers in own]
                sample = self.collector.sample(device, ranks)
                self._layers = known[0]  # Also for a rank that saw no batch.
                ranks.gather(lambda: models.append(self._frozen_model(trainer)))
                models[0].use_buffers_of_rank_0(ranks)
                self.collector.check_numbering(models[0], sample)
                summaries = self._measure(trainer, models[0], sample)
                summaries.lines[:0] = self.collector.notes()
                self._measured_weights = [weights_id(trainer)]
            return summaries
        except Exception as error:
            if isinstance(error, InterruptedError) or trainer.received_sigterm:
                exit_for_sigterm(trainer)
            if isinstance(error, NumberingError) and trainer.state.fn != "fit":
                raise
            self._forget()
            self._failure = f"{type(error).__name__}: {error}"
            step = trainer.global_step
            warn(trainer, f"{self._name} lost the figures of step {step}: {self._failure}")
            return None
        finally:
            self.collector.release(self)

    def _publish(self, trainer: Trainer, summaries: Summaries | None) -> None:
        if summaries is None:
            self._scalars.replace(trainer, {})
            return
        summaries.scalars[tag("cost", self.key, "seconds")] = self._budget.spent
        lines = summaries.lines + [
            f"{name}, which a callback monitors, was not measured and counts as NaN"
            for name in self._scalars.replace(trainer, summaries.scalars)
        ]
        say(trainer, *summaries.news, *(line for line in lines if line not in self._said))
        log_summaries(trainer, self._name, self.key, summaries, self.page)
        self._said = lines
        self._after_logging(trainer)


class FinalWeights(Callback):
    """However ``fit`` ends, has each monitor measure the weights that it ends with."""

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for monitor in _monitors_of(trainer):
            monitor.accept_raw_weights(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        monitors = _monitors_of(trainer) if trainer.enable_validation else []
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


def _is_first_sanity_check(trainer: Trainer) -> bool:
    return trainer.sanity_checking and not trainer.global_step


def _monitors_of(trainer: Any) -> list[Monitor]:
    return [each for each in trainer.callbacks if isinstance(each, Monitor)]


def _completed(monitor: Monitor, monitors: Sequence[Monitor]) -> list[Any]:
    """A monitor that was given no model, task or class names takes another's."""
    given = zip(*(each.watched for each in (monitor, *monitors)), strict=True)
    return [next((value for value in own if value is not None), None) for own in given]


def _order_callbacks(trainer: Any) -> None:
    """Monitors measure a validation before all other callbacks, and the final weights after them.

    Weight averaging takes its weights out as a validation ends, and puts them in as ``fit`` ends.
    """
    others = [each for each in trainer.callbacks if not isinstance(each, Monitor | FinalWeights)]
    trainer.callbacks = [*_monitors_of(trainer), *others, FinalWeights()]
