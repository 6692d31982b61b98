"""``FaithfulnessMonitor``: whether the explanations can be trusted on this model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from ..board.faithfulness import add_faithfulness
from ..board.page import Page
from ..board.text import tag
from ..faithfulness.curves import check_steps
from ..faithfulness.rankings import Ranking, method_for
from ..faithfulness.sampling import DEFAULT_STEPS
from ..faithfulness.summary import LayerFaithfulness, Ranker, across_classes, summarise
from ..relevance.budget import HALF_A_PASS, RELEVANCE, affordable_picks
from ..relevance.explainer import Explainer
from ..relevance.forward import Subject
from ..relevance.recipe import Rule
from ..relevance.study import Job, Outcome, Study
from ..tasks import Sample, Task
from ..tasks.names import ClassNames
from .monitor import Monitor, require_counts_if_given

_FEWEST_FLIPPED, _MOST_FLIPPED, _MOST_A_CLASS = 4, 12, 10
# For the budget: the curves' share of it, how many an object has in a layer, and their length.
_FOR_FLIPS, _CURVES, _ALL_CHANNELS = 0.75, 3, 256


class FaithfulnessMonitor(Monitor):
    """Logs concept flipping and insertion against a random order, and explanation complexity.

    Args:
        class_names: as for ``ContextBiasMonitor``, and by default another monitor's.
        model: likewise.
        task: likewise.
        layers: the modules whose output channels are set to zero. By default three across the
            depth, each taken after its batch norm.
        rule: what ranks the concepts: a rule, ``"max_activation"`` or ``"mean_activation"``.
        objects: how many labelled objects to flip concepts for, spread over the classes. By
            default 12, or in ``fit`` as many as the budget pays for, and at least 4.
        steps: how many points between a curve's ends to measure. None measures all. By default
            16, or 8 if the budget pays for few objects.
        objects_per_class: how many objects of each class give the complexity. By default 10, or
            as many as the budget pays for.
        every_n_epochs: in ``fit``, measure only in every n-th epoch and in the last.
        budget: as for ``ContextBiasMonitor``.

    Attributes:
        layers: the latest validation's figures, one ``LayerFaithfulness`` a layer.

    Example:
        >>> import lightning
        >>> trainer = lightning.Trainer(callbacks=[FaithfulnessMonitor(rule="gamma")], logger=False)
    """

    key = "faithfulness"
    prefixes = ("faithfulness/", "complexity/")

    def __init__(
        self,
        class_names: Sequence[str] | Mapping[int, str] | None = None,
        *,
        model: str | None = None,
        task: Task | None = None,
        layers: str | Sequence[str] | None = None,
        rule: Ranking | Rule = "zplus",
        objects: int | None = None,
        steps: int | Literal["auto"] | None = "auto",
        objects_per_class: int | None = None,
        every_n_epochs: int = 1,
        budget: float | None = 0.15,
    ) -> None:
        super().__init__(class_names, model, task, layers, every_n_epochs, budget)
        require_counts_if_given(objects=objects, objects_per_class=objects_per_class)
        if steps != "auto":
            check_steps(steps)
        self._ranking, self._method = rule, method_for(rule)
        self._objects, self._steps, self._objects_per_class = objects, steps, objects_per_class
        self._forget()

    @property
    def state_key(self) -> str:
        """Two of a kind then get our error, and not Lightning's advice to override this."""
        return str(self._generate_state_key(rule=self._ranking, layers=self._given_layers))

    def _forget(self) -> None:
        self.layers: list[LayerFaithfulness] = []

    def _objects_needed(self, trainer: Any) -> int:
        return max(self._objects or _MOST_FLIPPED, self._objects_per_class or _MOST_A_CLASS)

    def _check(self, subject: Subject, task: Task, sample: Sample) -> Sequence[str]:
        explainer = Explainer(subject, task, self._layers, self._method, after_norms=True)
        layers = list(explainer.trace(sample).attribution.layers)
        self._layers = explainer.layers
        return layers

    def _job(self, study: Study, names: ClassNames) -> Job:
        bank, (objects, steps) = study.bank, self._flips()
        flipped, ranked = across_classes(bank, objects), bank.first(self._objects_per_class or 0)
        if self._objects_per_class is None:
            # The same classes each time, since the complexity is a mean over them.
            order = sorted(bank.picks, key=lambda label: bank.picks[label][0])
            passes = (1 - _FOR_FLIPS) * self._purse.steady
            ranked = affordable_picks(bank, _MOST_A_CLASS, RELEVANCE, passes, order)
            self._purse.spent += RELEVANCE.of(ranked)
        return Job(
            Explainer(study.subject, study.task, self._layers, self._method, replays=True),
            sorted({*flipped, *ranked}),
            Ranker(study.subject, self._ranking, flipped, steps),
        )

    def _flips(self) -> tuple[int, int | None]:
        """Objects and steps. Objects differ more than curves of fewer steps do."""
        passes, steps = _FOR_FLIPS * self._purse.steady, self._steps
        if steps == "auto":
            is_short = passes < _MOST_FLIPPED / 2 * self._price(DEFAULT_STEPS)
            steps = DEFAULT_STEPS // 2 if is_short and self._objects is None else DEFAULT_STEPS
        objects = max(_FEWEST_FLIPPED, min(_MOST_FLIPPED, passes / self._price(steps)))
        return self._objects or int(objects), steps

    def _price(self, steps: int | None) -> float:
        """Of one object's curves."""
        return HALF_A_PASS * max(1, len(self._layers or ())) * _CURVES * (steps or _ALL_CHANNELS)

    def _measure(self, trainer: Any, study: Study, names: ClassNames, outcome: Outcome) -> Page:
        page, objects = Page(), [each for result in outcome.results for each in result]
        self.layers = summarise(objects)
        ranking = self._ranking.name if isinstance(self._ranking, Rule) else self._ranking
        add_faithfulness(page, self.layers, ranking)
        flipped = sum(bool(each.curves) for each in objects)
        page.scalars[tag("cost", self.key, "objects")] = flipped
        if self._objects is None:
            self._purse.spent += flipped * self._price(self._flips()[1])
        return page
