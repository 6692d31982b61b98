"""``ContextDebiasing``: the one callback that changes training."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from ..bias.measurement import BiasMeasurement
from ..bias.verdict import Verdict
from ..board.debiasing import debiasing_summaries
from ..debiasing.costs import Figures, measure_costs
from ..debiasing.transform import MEMORY_GB, DebiasingTransform
from ..debiasing.treatment import Treatment
from ..errors import SetupError
from ..sampling.collector import check_memory
from ..tasks.base import split_usual
from ..tasks.infer import infer_task
from ..tasks.names import ClassNames
from .console import say
from .context_bias import ContextBiasMonitor
from .loggers import log_summaries
from .monitor import STATE_VERSION
from .scalars import TrainerScalars
from .trainer import Callback, change_training_batches

Classes = Sequence[int | str]


class ContextDebiasing(Callback):
    """Changes the training batches of each class with an alert, until it needs no context.

    It goes beside a ``ContextBiasMonitor``, which then measures every validation. Without an alert,
    training is bit-identical to a run without it. Some images of each batch are replaced, as by
    ``DebiasingTransform``; how many follows from the class's reliance. It stops treating a class
    that the model cannot tell without its surroundings.

    Args:
        classes: names or labels to treat from the first step on, and never to stop treating.
        exempt: names or labels whose context is a fair cue, and which are never treated.
        seed: decides which objects go where.
        memory_gb: the most memory for earlier training images, on the batches' device.

    Attributes:
        treatments: by label: its ``state``, its ``rate``, and its figures ``before`` and ``now``.

    Example:
        >>> import lightning
        >>> callbacks = [ContextBiasMonitor(), ContextDebiasing()]
        >>> trainer = lightning.Trainer(callbacks=callbacks, logger=False)
    """

    def __init__(
        self,
        classes: Classes = (),
        *,
        exempt: Classes = (),
        seed: int = 0,
        memory_gb: float = MEMORY_GB,
    ) -> None:
        check_memory(memory_gb)
        if isinstance(classes, Mapping):
            raise SetupError("classes must be a list. Their rates follow from their reliance.")
        self._given = [
            [each] if isinstance(each, str | int) else [*each] for each in (classes, exempt)
        ]
        self._seed, self._memory_gb = seed, memory_gb
        self._scalars = TrainerScalars(("debias/",))
        self._transform: DebiasingTransform | None = None
        self._news: list[str] = []
        self.load_state_dict({})

    def __getstate__(self) -> dict[str, Any]:
        """A copy that is made during ``fit`` has no images, and no hold on that run."""
        kept = {k: v for k, v in vars(self).items() if k not in ("_restore", "_monitor")}
        return kept | {"_transform": None}

    def state_dict(self) -> dict[str, Any]:
        treatments = {
            label: asdict(own) | {"before": [*own.before], "now": [*own.now]}
            for label, own in self.treatments.items()
        }
        return {
            "format_version": STATE_VERSION,
            "num_classes": self._num_classes,
            "treatments": treatments,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._num_classes: int | None = state_dict.get("num_classes")
        self.treatments = {
            label: Treatment(**own | {key: Figures(*own[key]) for key in ("before", "now")})
            for label, own in state_dict.get("treatments", {}).items()
        }

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        callbacks: Any = trainer.callbacks  # type: ignore[attr-defined]
        monitor = next((each for each in callbacks if isinstance(each, ContextBiasMonitor)), None)
        if monitor is None or not monitor.gives_verdicts:
            raise SetupError(
                "ContextDebiasing acts on alerts, so the Trainer also needs a "
                "cw.ContextBiasMonitor() with its swaps on."
            )
        self._monitor, monitor.follower = monitor, self
        self._scalars.prepare_early_stopping(trainer, 1)
        if not trainer.global_step:
            self.load_state_dict({})

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.enable_validation and not self._given[0]:
            raise SetupError(
                "ContextDebiasing acts on alerts, but this run has no validation. Turn that on, or "
                "name the classes to treat in classes=."
            )
        self._transform, self._is_fresh = None, True
        self._restore = change_training_batches(
            trainer, lambda batch: self._treated(trainer, batch)
        )

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A checkpoint holds no images. So they are dropped wherever a run may be resumed.
        self._is_fresh = True

    on_validation_end = on_train_epoch_start

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.teardown(trainer, pl_module, "fit")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        vars(self).pop("_restore", lambda: None)()
        if (monitor := vars(self).pop("_monitor", None)) is not None:
            monitor.follower = None
        self._transform = None

    def _treated(self, trainer: Trainer, batch: Any) -> Any:
        self._transform = self._transform or self._new_transform(trainer, batch)
        if self._transform is None:
            return batch
        if self._is_fresh:
            self._transform.restart((self._seed, trainer.global_rank, trainer.global_step))
            self._is_fresh = False
        self._transform.rates = {label: each.rate for label, each in self.treatments.items()}
        return self._transform(batch)

    def _new_transform(self, trainer: Trainer, batch: Any) -> DebiasingTransform | None:
        """Once the monitor has tried the model."""
        reader = self._monitor.collector.reader
        if not reader.is_checked and self._num_classes is None:
            self._monitor.check_training_batch(trainer, batch)
        task = reader.task or infer_task(split_usual(batch)[1], trainer.lightning_module)
        self._num_classes = reader.num_classes or self._num_classes
        if self._num_classes is None and not task.has_boxes:
            return None
        self._names = ClassNames(
            reader.class_names and task.names(reader.class_names, self._num_classes)
        )
        self._named, self._exempt = map(self._labels, self._given)
        if both := self._named & self._exempt:
            raise SetupError(f"{self._names[both.pop()]} is in both classes and exempt. Keep one.")
        self.treatments = {k: Treatment(Figures(), Figures()) for k in sorted(self._named)} | {
            label: each for label, each in self.treatments.items() if label not in self._exempt
        }
        transform = DebiasingTransform({}, self._num_classes, task=task, memory_gb=self._memory_gb)
        transform.check(batch)
        return transform

    def _labels(self, classes: Classes) -> set[int]:
        labels = {
            self._names.label_of(each) if isinstance(each, str) else int(each) for each in classes
        }
        if self._num_classes and (unknown := labels - set(range(max(2, self._num_classes)))):
            raise SetupError(
                f"The model has {self._num_classes} outputs, and no class {unknown.pop()}."
            )
        return labels

    def follow(self, measured: BiasMeasurement) -> None:
        """The monitor calls this on every rank, with each measurement during ``fit``."""
        if self._transform is None:
            return
        verdicts = _worst(measured.verdicts)
        alerts = {k for k, v in verdicts.items() if v.status == "alert" and not v.is_background}
        labels = sorted((alerts - self._exempt | self.treatments.keys()) & verdicts.keys())
        costs = {
            label: figures
            for loader, swapper in measured.swappers.items()
            for label, figures in measure_costs(
                swapper, [k for k in labels if verdicts[k].loader == loader]
            ).items()
        }
        for label in labels:
            verdict, old = verdicts[label], self.treatments.get(label)
            reliance = (
                max(verdict.reliance, verdict.phantom) if verdict.has_phantom else verdict.reliance
            )
            now = costs[label]._replace(reliance=reliance)
            new = old.after(verdict, now, label not in self._named) if old else Treatment(now, now)
            self.treatments[label] = new
            if old is None or new.state != old.state:
                self._news.append(new.message(self._names[label]))

    def publish(self, trainer: Trainer) -> None:
        """Likewise, once the measurement has reached the loggers."""
        if self._transform is None:
            return
        latest, bands = self._transform.latest, self._monitor.bands
        summaries = debiasing_summaries(self.treatments, self._names, latest, bands)
        self._scalars.replace(trainer, summaries.scalars)
        say(trainer, *self._news)
        log_summaries(trainer, type(self).__name__, "debias", summaries, self._monitor.page)
        self._transform.latest, self._news = [], []


def _worst(verdicts: Sequence[Verdict]) -> Mapping[int, Verdict]:
    """Of each class's verdicts in several loaders."""
    order = ("clean", "not testable", "undecided", "alert")

    def rank(verdict: Verdict) -> tuple[int, float]:
        return order.index(verdict.status), verdict.reliance if verdict.has_figures else -math.inf

    return {verdict.label: verdict for verdict in sorted(verdicts, key=rank)}
