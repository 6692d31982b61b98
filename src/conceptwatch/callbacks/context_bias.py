"""``ContextBiasMonitor``: each class's concepts, and alerts on classes that need their context."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..bias.decision import FEWEST_IMAGES
from ..bias.report import write_report
from ..bias.verdict import Verdict
from ..board.page import Page
from ..board.text import listed, tag
from ..errors import BiasCheckError, SetupError
from ..relevance.explainer import EstimatorName, Explainer, Method
from ..relevance.forward import Subject
from ..relevance.recipe import Rule, RuleName
from ..relevance.study import Job, Outcome, Study
from ..relevance.summary import ClassConcepts
from ..tasks import Sample, Task
from ..tasks.names import ClassNames
from .concept_log import MOST_OBJECTS, ConceptLog
from .monitor import Monitor, is_final, require_counts, require_counts_if_given
from .outlet import moment_of
from .swap_log import SwapLog
from .team import MEMORY_GB

# Of what the swaps could spend, this much is kept for pictures.
_FOR_PICTURES = 0.2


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
        objects_per_class: how many labelled objects of each class to explain. By default 20, or as
            many as the budget pays for. If that is under 3, classes take turns.
        top_concepts: how many concepts a class and layer to list and draw.
        pictured_classes: how many classes get pictures at one validation of ``fit``. They take
            turns. The last epoch, ``validate`` and ``test`` draw all. By default 4, as far as the
            budget goes.
        concepts: False leaves out the concepts, and with them all relevance propagation.
        swaps: False leaves out the background swaps, and with them the alerts.
        threshold: a class has an alert once the lower bound of its reliance passes this.
        tolerance: a class is clean once the upper bound is under this.
        max_swaps: the most swaps for one test. By default 80 during ``fit``, and 320 at its end
            and in ``validate`` and ``test``, as far as the budget goes.
        seed: decides which donors each object meets.
        memory_gb: the most CPU memory for the sampled images.
        on_alert: called with a class's ``Verdict`` when its alert starts and when it clears;
            under DDP on rank 0 only.
        fail_on_alert: make ``validate`` and ``test`` raise ``BiasCheckError`` on an alert, or
            if too few classes could be tested.
        every_n_epochs: in ``fit``, measure only in every n-th epoch and in the last.
        budget: in ``fit``, the most work to spend over the run, as a share of the training's. It
            lowers only the counts that you leave out. None means no limit.

    Attributes:
        alerts: the verdicts that are alerts, the largest reliance first.
        verdicts: each labelled class's ``Verdict`` after the latest validation.
        classes: that validation's concepts, one ``ClassConcepts`` for each class it explained.
        report_path: where its JSON report is.

    Example:
        >>> import lightning
        >>> monitor = ContextBiasMonitor(class_names=["water", "boat", "car"])
        >>> trainer = lightning.Trainer(callbacks=[monitor], logger=False)
    """

    key = "context_bias"
    prefixes = ("bias/", "context/")
    takes_turns = True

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
        swaps: bool = True,
        threshold: float = 0.1,
        tolerance: float = 0.25,
        max_swaps: int | None = None,
        seed: int = 0,
        memory_gb: float = MEMORY_GB,
        on_alert: Callable[[Verdict], object] | None = None,
        fail_on_alert: bool = False,
        every_n_epochs: int = 1,
        budget: float | None = 0.25,
    ) -> None:
        super().__init__(class_names, model, task, layers, every_n_epochs, budget)
        require_counts(top_concepts=top_concepts)
        require_counts_if_given(
            objects_per_class=objects_per_class, pictured_classes=pictured_classes
        )
        if not swaps and (not concepts or on_alert or fail_on_alert):
            raise SetupError(
                "swaps=False turns the alerts off, so it cannot go with on_alert, fail_on_alert or "
                "concepts=False."
            )
        if not memory_gb > 0 or not (on_alert is None or callable(on_alert)):
            raise SetupError("memory_gb must be more than 0, and on_alert a function.")
        self._method = Method.of(rule, composite, estimator, max(10, 2 * top_concepts))
        self._concepts, self._swaps, self._memory_gb = concepts, swaps, memory_gb
        self._concept_log = ConceptLog(objects_per_class, top_concepts, pictured_classes)
        self._swap_log = SwapLog(threshold, tolerance, max_swaps, seed, pictured_classes)
        self._on_alert, self._fail_on_alert = on_alert, fail_on_alert
        self._folder = ""
        self._forget()

    @property
    def alerts(self) -> list[Verdict]:
        alerts = [verdict for verdict in self.verdicts if verdict.status == "alert"]
        return sorted(alerts, key=lambda alert: -alert.reliance)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._folder = f"{trainer.log_dir or trainer.default_root_dir}/conceptwatch"

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not self._fail_on_alert or trainer.state.fn == "fit":
            return
        if self.alerts:
            raise BiasCheckError("\n".join(map(str, self.alerts)))
        common = [verdict for verdict in self.verdicts if verdict.images >= FEWEST_IMAGES]
        untested = [verdict for verdict in common if verdict.status == "not testable"]
        if 2 * len(untested) >= len(common):
            reasons = self._outlet.failure or " ".join(map(str, (untested or self.verdicts)[:8]))
            raise BiasCheckError(f"Too few classes could be tested for context bias. {reasons}")

    on_test_end = on_validation_end

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self._swap_log.state() | self._concept_log.state()

    def _restore(self, state: Mapping[str, Any]) -> None:
        super()._restore(state)
        self._swap_log.restore(state)
        self._concept_log.restore(state)

    def _forget(self) -> None:
        self.classes: list[ClassConcepts] = []
        self.verdicts: list[Verdict] = []
        self.report_path: str | None = None
        self._changes: list[Verdict] = []

    def _objects_needed(self, trainer: Any) -> int:
        swaps = self._swaps * self._swap_log.most_swaps(is_final(trainer))
        return max(self._concept_log.objects_per_class or MOST_OBJECTS, swaps // 2)

    def _check(self, subject: Subject, task: Task, sample: Sample) -> Sequence[str]:
        if not self._concepts:
            return []
        explainer = Explainer(subject, task, self._layers, self._method)
        trace = explainer.trace(sample)
        trace.scores(trace.matches[:1])
        self._layers = explainer.layers
        return list(trace.attribution.layers)

    def _job(self, study: Study, names: ClassNames) -> Job | None:
        if not self._concepts:
            return None
        explainer = Explainer(study.subject, study.task, self._layers, self._method)
        endings = {name.rsplit("/", 1)[1] for name in self._followed if name.startswith("context/")}
        needed = [label for label in study.bank.picks if tag(names[label]) in endings]
        return self._concept_log.job(study.bank, explainer, self._purse, needed)

    def _measure(self, trainer: Any, study: Study, names: ClassNames, outcome: Outcome) -> Page:
        page, purse, job = Page(), self._purse, outcome.job
        if study.bank.per_class < self._objects_needed(trainer):
            page.lines.append(
                f"only {study.bank.per_class} objects a class fit into memory_gb={self._memory_gb}"
            )
        if absent := listed(names.beyond(study.bank.picks)):
            page.lines.append(f"no figures for {absent}: not among the validation labels")
        fresh: list[Verdict] = []
        if self._swaps:
            explainer = job.explainer if job else None
            with purse.part(1 - _FOR_PICTURES * self._concepts) as share:
                self.verdicts, fresh, self._changes = self._swap_log.add_to(
                    page, trainer, study, names, explainer, share, self._followed
                )
        if job is not None:
            new = [verdict.label for verdict in self._changes if verdict.status == "alert"]
            self.classes = self._concept_log.add_to(
                page, study, outcome, names, self.alerts, new, purse, is_final(trainer)
            )
            page.scalars[tag("cost", self.key, "objects")] = sum(c.objects for c in self.classes)
        self._swap_log.standing.remember(fresh, trainer.global_step)
        return page

    def _published(self, trainer: Any) -> None:
        if not (self._swaps and trainer.is_global_zero):
            return
        with self._outlet.guard(trainer, "write its report"):
            run = vars(moment_of(trainer))
            criteria = self._swap_log.criteria
            self.report_path = write_report(self._folder, run, criteria, self.verdicts)
        if self.report_path is not None and is_final(trainer):
            self._outlet.tell(trainer, f"all verdicts are in {self.report_path}")
        for verdict in self._changes:
            if self._on_alert is not None:
                with self._outlet.guard(trainer, "finish on_alert"):
                    self._on_alert(verdict)
