"""``ContextBiasMonitor``'s concepts: which objects are explained, and which classes are drawn."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..bias.verdict import Verdict
from ..board.colours import Colours
from ..board.concepts import add_concepts, painter
from ..board.page import Page
from ..board.rota import Rota
from ..relevance.atlas import Key, atlas_price, draw_atlases
from ..relevance.budget import CONTEXT_SCORES, Purse, affordable_picks
from ..relevance.explainer import Explainer
from ..relevance.study import Job, Outcome, Study
from ..relevance.summary import ClassConcepts
from ..relevance.survey import Survey, measure
from ..tasks.bank import Bank
from ..tasks.names import ClassNames

MOST_OBJECTS, MOST_PICTURED = 20, 4
_FOR_SCORES = 1 / 3
_FEWER = "the budget pays for fewer objects than usual; budget=None or trainer.validate takes all"


class ConceptLog:
    """A count that is None is fitted to the budget."""

    def __init__(self, objects_per_class: int | None, top: int, pictured: int | None) -> None:
        self.objects_per_class, self._top, self._pictured = objects_per_class, top, pictured
        self.restore({})

    def restore(self, state: Mapping[str, Any]) -> None:
        self._explained, self._drawn = (Rota(state.get(key, {})) for key in ("explained", "drawn"))

    def state(self) -> dict[str, Any]:
        return {"explained": dict(self._explained.last), "drawn": dict(self._drawn.last)}

    def job(self, bank: Bank, explainer: Explainer, purse: Purse, needed: Collection[int]) -> Job:
        if self.objects_per_class is not None:
            return Job(explainer, bank.first(self.objects_per_class), measure)
        order, passes = self._explained.order(bank.picks, needed), _FOR_SCORES * purse.steady
        picks = affordable_picks(bank, MOST_OBJECTS, CONTEXT_SCORES, passes, order, len(needed) + 1)
        # The fewest objects may cost more. That must not starve the swaps.
        purse.spent += min(passes, CONTEXT_SCORES.of(picks))
        return Job(explainer, picks, measure)

    def add_to(
        self,
        page: Page,
        study: Study,
        outcome: Outcome,
        names: ClassNames,
        alerts: Sequence[Verdict],
        new: Collection[int],
        purse: Purse,
        is_last: bool,
    ) -> list[ClassConcepts]:
        """``new`` has the labels whose ``alerts`` have just started, which are drawn first."""
        job = outcome.job
        assert job is not None
        labels = {pick.label for pick in job.picks}
        if len(job.picks) < len(study.bank.first(self.objects_per_class or MOST_OBJECTS)):
            page.lines.append(_FEWER)
        survey = Survey(outcome.results, labels, names, self._top)
        found = {each.label: each for each in survey.classes}
        wanted: dict[int, list[Key]] = {}
        most = None if is_last else self._pictured or MOST_PICTURED
        for label in self._drawn.order(found, new)[:most]:
            keys = _keys(found[label], alerts)
            if self._pictured is None:
                price = atlas_price(survey.objects[label], keys)
                if purse.left < (price if wanted else 0) and label not in new:
                    break
                purse.spent += price
            wanted[label] = keys
        draw = painter(Colours.of(study.bank.samples))
        atlases = draw_atlases(study, job.explainer, survey.objects, wanted, draw)
        add_concepts(page, survey, names, atlases, sorted(study.bank.picks.keys() - labels))
        self._explained.served(labels)
        self._drawn.served(wanted)
        return survey.classes


def _keys(found: ClassConcepts, alerts: Sequence[Verdict]) -> list[Key]:
    """The concepts for a class's atlas: those that carry its alert, and its most relevant."""
    own = (alert for alert in alerts if alert.label == found.label)
    keys = [(carrier.layer, carrier.index) for alert in own for carrier in alert.concepts]
    keys += [(layer.name, each.index) for layer in found.layers for each in layer.concepts]
    return list(dict.fromkeys(keys))
