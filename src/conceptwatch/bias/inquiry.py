"""One validation's verdicts, with the causes of its alerts."""

from __future__ import annotations

from dataclasses import replace

from ..relevance.explainer import Explainer
from ..relevance.study import Study
from ..tasks.names import ClassNames
from .alerts import held_open
from .audit import Audit
from .causes import Evidence, carriers, examples, leaned_on
from .decision import Criteria
from .trials import Bench
from .turns import Turns
from .verdict import Verdict


class Inquiry:
    """``verdicts`` are fresh, and ``waiting`` are not. With no ``explainer``, none has concepts."""

    def __init__(
        self,
        study: Study,
        criteria: Criteria,
        names: ClassNames,
        explainer: Explainer | None,
        turns: Turns,
        seed: int,
    ) -> None:
        self._bench, self._names = Bench(study, seed, turns.purse), names
        self._audit, self._explainer = Audit(self._bench, criteria, names, turns), explainer
        fresh, self.waiting = self._audit.verdicts()
        verdicts = (held_open(each, turns.held, criteria.threshold) for each in fresh)
        self.verdicts = [self._explained(v) if v.status == "alert" else v for v in verdicts]
        self.swaps = len({trial.stage for trial in self._bench.scores})

    def _explained(self, alert: Verdict) -> Verdict:
        test = self._audit.tests[alert.label]
        companion = leaned_on(self._bench, test)
        return replace(
            alert,
            leans_on=None if companion is None else self._names[companion],
            concepts=carriers(self._bench, test, self._explainer) if self._explainer else (),
        )

    def evidence(self, alert: Verdict) -> list[Evidence]:
        test = self._audit.tests[alert.label]
        return examples(self._bench, test, self._explainer, alert.concepts)
