"""A whole measurement of context bias as ``Summaries``."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ..bias.measurement import BiasMeasurement
from ..bias.verdict import Verdict, alerts_among
from ..concepts.summary import ClassConcepts
from .alerts import add_evidence, add_verdicts, undecided_among
from .concepts import CHARTED_CONCEPTS, add_atlas, add_concepts
from .summaries import Summaries

#: A class's pictures take about half a megabyte.
MOST_PICTURED = 100
_SUSPECTS = 4


def bias_summaries(
    measured: BiasMeasurement,
    verdicts: Sequence[Verdict],
    pictured: Sequence[ClassConcepts],
    news: Sequence[str] = (),
) -> Summaries:
    """With the swaps of the alerts and of the undecided classes that lose the most."""
    summaries, criteria = Summaries(news=list(news)), measured.settings.criteria
    with measured.sparing_verdicts():
        if criteria is not None:
            suspects = [v for v in undecided_among(verdicts) if v.reliance > criteria.threshold]
            shown = alerts_among(verdicts)[:MOST_PICTURED] + suspects[:_SUSPECTS]
            for verdict, evidence in zip(shown, measured.evidence(shown), strict=True):
                responses = measured.responses.get(verdict.key, ())
                summaries.drawings.append(
                    partial(add_evidence, summaries, verdict, evidence, responses)
                )
        for found, atlas in measured.atlases(pictured):
            summaries.drawings.append(partial(add_atlas, summaries, found, atlas))
    summaries.lines += measured.notes
    if measured.settings.method is not None:
        add_concepts(summaries, measured.classes(CHARTED_CONCEPTS), measured.notes)
    if criteria is not None:
        add_verdicts(summaries, verdicts, news)
        summaries.parts["criteria"] = vars(criteria)
    return summaries
