"""``FaithfulnessMonitor``: whether the explanations can be trusted on this model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

from lightning.pytorch import Trainer

from ..board.faithfulness import add_faithfulness
from ..board.summaries import Summaries
from ..board.text import tag
from ..errors import require_counts
from ..faithfulness.curves import check_steps
from ..faithfulness.rankings import Ranking, method_for
from ..faithfulness.sampling import DEFAULT_STEPS
from ..faithfulness.summary import LayerFaithfulness, measure_faithfulness
from ..model import FrozenModel
from ..network import Layers
from ..relevance.explainer import Explainer
from ..relevance.recipe import RANKING_RULE, Rule
from ..sampling import Sample
from ..tasks import Batch, Task
from .monitor import Monitor

_FLIPPED, _OBJECTS_PER_CLASS = 12, 10


class FaithfulnessMonitor(Monitor):
    """Logs concept flipping and insertion against a random order, and explanation complexity.

    Args:
        class_names: as for ``ContextBiasMonitor``, and by default another monitor's.
        model: likewise.
        task: likewise.
        layers: the modules whose output channels are set to zero. By default three across the
            depth, each taken after its batch norm.
        rule: what ranks the concepts: a rule, ``"max_activation"`` or ``"mean_activation"``. By
            default ε, as in ``ContextBiasMonitor``.
        objects: how many labelled objects to flip concepts for, spread over the classes. By
            default 12.
        steps: how many points between a curve's ends to measure. None measures all. By default 16.
        objects_per_class: how many objects of each class give the complexity. By default 10.
        every_n_epochs: in ``fit``, measure only in every n-th epoch, and the final weights.
        budget: as for ``ContextBiasMonitor``.

    Attributes:
        layers: the latest measurement's figures, one ``LayerFaithfulness`` a layer.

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
        rule: Ranking | Rule = RANKING_RULE,
        objects: int | None = None,
        steps: int | Literal["auto"] | None = "auto",
        objects_per_class: int | None = None,
        every_n_epochs: int = 1,
        budget: float | None = 0.05,
    ) -> None:
        super().__init__(class_names, model, task, layers, every_n_epochs, budget)
        require_counts(objects=objects, objects_per_class=objects_per_class)
        self._steps = DEFAULT_STEPS if steps == "auto" else steps
        check_steps(self._steps)
        self._ranking, self._method = rule, method_for(rule)
        self._objects = objects or _FLIPPED
        self._objects_per_class = objects_per_class or _OBJECTS_PER_CLASS

    @property
    def state_key(self) -> str:
        """Two of a kind then get our error, and not Lightning's advice to override this."""
        return str(self._generate_state_key(rule=self._ranking, layers=self._given_layers))

    def _forget(self) -> None:
        self.layers: list[LayerFaithfulness] = []

    @property
    def sampled_per_class(self) -> int:
        return max(self._objects, self._objects_per_class)

    def _check(
        self, model: FrozenModel, one: Batch, layers: Layers
    ) -> tuple[Layers, Sequence[str]]:
        explainer = Explainer(model, layers, self._method, after_norms=True)
        names = list(explainer.trace(one).attribution.layers)
        return explainer.layers, names

    def _measure(self, trainer: Trainer, model: FrozenModel, sample: Sample) -> Summaries:
        explainer = Explainer(model, self._layers, self._method, replays=True)
        self.layers = measure_faithfulness(
            explainer, sample, self._ranking, self._objects, self._steps, self._objects_per_class
        )
        summaries = Summaries()
        ranking = self._ranking.name if isinstance(self._ranking, Rule) else self._ranking
        add_faithfulness(summaries, self.layers, ranking)
        flipped = max((len(layer.curves) for layer in self.layers), default=0)
        summaries.scalars[tag("cost", self.key, "objects")] = flipped
        return summaries
