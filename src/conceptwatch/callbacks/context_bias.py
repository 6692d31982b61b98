"""``ContextBiasMonitor``: each class's concepts, and alerts on classes that need their context."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, Protocol

from lightning.pytorch import LightningModule, Trainer

from ..bias.alerts import AlertState, announcement
from ..bias.backgrounds import Source
from ..bias.decision import release_check
from ..bias.measurement import BiasMeasurement, BiasSettings
from ..bias.report import SwapRow, write_report, write_swaps
from ..bias.verdict import Verdict, alerts_among
from ..board.alerts import closing_lines
from ..board.bias import MOST_PICTURED, bias_summaries
from ..board.summaries import Summaries
from ..board.text import tag
from ..concepts.summary import ClassConcepts
from ..errors import BiasCheckError, SetupError, require_counts
from ..model import FrozenModel
from ..network import Layers
from ..relevance.explainer import EstimatorName
from ..relevance.recipe import Rule, RuleName
from ..sampling import Sample
from ..sampling.collector import MEMORY_GB, Groups, check_groups, check_memory
from ..sampling.colours import Bands
from ..tasks import Batch, Task
from .console import guard, say
from .loggers import new_report_path, upload_report
from .monitor import Monitor
from .trainer import checkpoint_of, is_final, moment_of

_PICTURED_IN_FIT = 4


class Follower(Protocol):
    """A callback that acts on each measurement during ``fit``."""

    def follow(self, measured: BiasMeasurement) -> None: ...
    def publish(self, trainer: Trainer) -> None: ...


class ContextBiasMonitor(Monitor):
    """Logs which concepts each class uses (L-CRP), and alerts when a class needs its context.

    It works in ``fit``, ``validate`` and ``test``, and does not change training.

    Args:
        class_names: a list in the order of the class indices, or a dict from index to name.
        model: the submodule to explain. By default the ``LightningModule``'s ``forward``, or its
            only child with weights if it has no ``forward``.
        task: a ``Segmentation`` or ``Detection``. By default it follows from the targets.
        layers: names from ``named_modules()`` or glob patterns. By default, three across the depth.
        rule: as in ``explain``.
        composite: as in ``explain``.
        estimator: as in ``explain``.
        objects_per_class: how many labelled objects of each class to explain. By default 20.
        top_concepts: how many concepts a class and layer to list and draw.
        pictured_classes: how many classes get pictures of their concepts at one measurement during
            ``fit``. By default 4, and others each time. The last epoch, ``validate`` and ``test``
            draw up to 100.
        concepts: False leaves out the concepts, and with them all relevance propagation.
        sensitivity: also log the concepts' ``BackgroundSensitivity``. Each object is then explained
            on eight perturbed backgrounds too.
        swaps: False leaves out the background swaps, and with them the alerts.
        threshold: a class has an alert once the lower bound of its reliance passes this.
        tolerance: a class is clean once the upper bound is under this.
        max_swaps: the most swaps for one test. By default 320.
        seed: decides which donors each object meets.
        backgrounds: a folder of pictures or a data set that shows none of the classes, as further
            foreign backgrounds. A class that is in every image needs them for an alert.
        groups: ``batch → one name or number an image``, for its video, patient or site. The images
            of a group count as one observation. By default, near-identical images do.
        bands: the three channels that pictures show as red, green and blue. By default the first.
        memory_gb: the most CPU memory for the sampled images. The rest go to a temporary file.
        on_alert: called with a class's ``Verdict`` when its alert starts and when it clears;
            under DDP on rank 0 only.
        fail_on_alert: make ``validate`` and ``test`` raise ``BiasCheckError`` on an alert, on an
            undecided class that loses more than ``tolerance``, or if half have no decision.
        every_n_epochs: in ``fit``, measure only in every n-th epoch, and the final weights.
        budget: in ``fit``, the share of the training's time that it may spend. It keeps to that by
            leaving out validations. None measures every one.

    Attributes:
        alerts: the verdicts that are alerts, the largest reliance first.
        verdicts: from the latest measurement, a ``Verdict`` for each class of each data loader.
        classes: that measurement's concepts, one ``ClassConcepts`` for each class it explained.
        report_path: where its JSON report is. The CSV file of its swaps has the same stem.
        html_path: where the HTML file is, once the run has ended.

    Example:
        >>> import lightning
        >>> monitor = ContextBiasMonitor(class_names=["water", "boat", "car"])
        >>> trainer = lightning.Trainer(callbacks=[monitor], logger=False)
    """

    key = "context_bias"
    prefixes = ("bias/", "context/", "sensitivity/")

    def __init__(
        self,
        class_names: Sequence[str] | Mapping[int, str] | None = None,
        *,
        model: str | None = None,
        task: Task | None = None,
        layers: str | Sequence[str] | None = None,
        rule: RuleName | Rule | None = None,
        composite: Any = None,
        estimator: EstimatorName = "heatmap",
        objects_per_class: int | None = None,
        top_concepts: int = 4,
        pictured_classes: int | None = None,
        concepts: bool = True,
        sensitivity: bool = False,
        swaps: bool = True,
        threshold: float = 0.1,
        tolerance: float = 0.25,
        max_swaps: int | None = None,
        seed: int = 0,
        backgrounds: Source | None = None,
        groups: Groups | None = None,
        bands: Bands | None = None,
        memory_gb: float = MEMORY_GB,
        on_alert: Callable[[Verdict], object] | None = None,
        fail_on_alert: bool = False,
        every_n_epochs: int = 1,
        budget: float | None = 0.1,
    ) -> None:
        super().__init__(class_names, model, task, layers, every_n_epochs, budget)
        require_counts(pictured_classes=pictured_classes)
        check_memory(memory_gb)
        check_groups(groups)
        if not swaps and (on_alert or fail_on_alert):
            raise SetupError(
                "swaps=False turns the alerts off, so it cannot go with on_alert or fail_on_alert."
            )
        if not (on_alert is None or callable(on_alert)):
            raise SetupError(f"on_alert must be a function, not {on_alert!r}.")
        self._settings = BiasSettings.of(
            *(rule, composite, estimator, objects_per_class, top_concepts, concepts, swaps),
            *(threshold, tolerance, max_swaps, seed, backgrounds, sensitivity),
        )
        self.memory_gb, self._pictured = memory_gb, pictured_classes or _PICTURED_IN_FIT
        self.groups, self._on_alert, self._fail_on_alert = groups, on_alert, fail_on_alert
        self.bands = bands
        self.follower: Follower | None = None
        self.load_state_dict({})

    @property
    def alerts(self) -> list[Verdict]:
        return alerts_among(self.verdicts)

    @property
    def sampled_per_class(self) -> int:
        return self._settings.sampled_per_class

    @property
    def gives_verdicts(self) -> bool:
        return self._settings.criteria is not None

    def _is_depended_on(self, trainer: Trainer) -> bool:
        return self.follower is not None or super()._is_depended_on(trainer)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self._alert_state.state_dict() | {"pictured": self._drawn}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._alert_state = AlertState(state_dict)
        self._drawn: int = state_dict.get("pictured", 0)

    def _forget(self) -> None:
        self.classes: list[ClassConcepts] = []
        self.verdicts: list[Verdict] = []
        self.report_path = None
        self._report: tuple[str, dict[str, Any]] | None = None
        self._changes: list[Verdict] = []
        self._swap_rows: list[SwapRow] = []

    def _skip(self) -> None:
        self.verdicts, self._changes, self._report = self._alert_state.latest, [], None

    def _check(
        self, model: FrozenModel, one: Batch, layers: Layers
    ) -> tuple[Layers, Sequence[str]]:
        return self._settings.check(model, one, layers, self.collector.reader)

    def _measure(self, trainer: Trainer, model: FrozenModel, sample: Sample) -> Summaries:
        settings, moment = self._settings, moment_of(trainer)
        # A release check depends on nothing that came before it.
        held = self._alert_state.open if moment.stage == "fit" else ()
        measured = BiasMeasurement(
            model, sample, self.collector.reader, settings, self._layers, self._bands, held
        )
        self.verdicts, self.classes = measured.verdicts, measured.classes(settings.top_concepts)
        if moment.stage == "fit":
            self.verdicts = self._alert_state.dated(self.verdicts, moment.epoch or 0)
        pictured, self._swap_rows = self._to_picture(is_final(trainer)), measured.swap_rows()
        changes = self._alert_state.changes(self.verdicts)
        summaries = bias_summaries(measured, self.verdicts, pictured, [*map(announcement, changes)])
        if self.follower is not None:
            self.follower.follow(measured)
        if settings.method is not None:
            objects = sum(each.objects for each in self.classes)
            summaries.scalars[tag("cost", self.key, "objects")] = objects
        if settings.criteria is not None:
            self._changes = self._alert_state.update(self.verdicts, trainer.global_step)
            summaries.scalars[tag("cost", self.key, "swaps")] = measured.swaps
        return summaries

    def _to_picture(self, draws_all: bool) -> list[ClassConcepts]:
        """New alerts come first, and then the classes that follow those drawn last time."""
        start = self._drawn % max(1, len(self.classes))
        urgent = {a.label for a in self.alerts if draws_all or a.key not in self._alert_state.open}
        order = sorted(
            self.classes[start:] + self.classes[:start], key=lambda c: c.label not in urgent
        )
        shown = order[: MOST_PICTURED if draws_all else self._pictured]
        self._drawn += sum(found.label not in urgent for found in shown)
        return shown

    def _after_logging(self, trainer: Trainer) -> None:
        if self.follower is not None:
            self.follower.publish(trainer)
        if self._settings.criteria is None or not trainer.is_global_zero:
            return
        with guard(trainer, "ContextBiasMonitor could not write its report"):
            self._report = new_report_path(trainer), asdict(moment_of(trainer))
            self._write_report(trainer, checkpoint_of(trainer))
            table = f"{self._report[0].removesuffix('.json')}.csv"
            write_swaps(table, self._swap_rows)
            upload_report(trainer, table)
        for verdict in self._changes:
            if self._on_alert is not None:
                with guard(trainer, "ContextBiasMonitor could not finish on_alert"):
                    self._on_alert(verdict)

    def _write_report(self, trainer: Trainer, checkpoint: str | None) -> None:
        assert self._settings.criteria is not None and self._report is not None
        (path, moment), verdicts = self._report, self.verdicts
        write_report(path, moment | {"checkpoint": checkpoint}, self._settings.criteria, verdicts)
        self.report_path = path
        upload_report(trainer, path)

    def sum_up(self, trainer: Trainer) -> None:
        # In fit, a checkpoint is saved only after the validation.
        if trainer.state.fn == "fit" and self._report and (saved := checkpoint_of(trainer)):
            with guard(trainer, "ContextBiasMonitor could not write its report"):
                self._write_report(trainer, saved)
        still_open = self._alert_state.open - {verdict.key for verdict in self._changes}
        say(trainer, *closing_lines(self.verdicts, still_open))
        if self.report_path is not None:
            say(trainer, f"all verdicts are in {self.report_path}")
        if self._fail_on_alert and trainer.state.fn != "fit":
            assert self._settings.criteria is not None
            release_check(self.verdicts, self._settings.criteria.tolerance, self._failure)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        # Where no batch runs, Lightning calls none of the hooks that measure.
        if self._fail_on_alert and stage in ("validate", "test") and not self.verdicts:
            raise BiasCheckError("Too few classes could be tested for context bias. No batch ran.")
