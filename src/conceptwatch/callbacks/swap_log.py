"""``ContextBiasMonitor``'s swaps: which classes are tested, and what is shown of the verdicts."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..bias.alerts import announcement, changes
from ..bias.causes import examples_price
from ..bias.decision import Criteria
from ..bias.inquiry import Inquiry
from ..bias.standing import Standing
from ..bias.turns import SWAP, USUAL_SWAPS, Turns
from ..bias.verdict import Verdict
from ..board.alerts import add_evidence, add_verdicts, evidence_rows
from ..board.colours import Colours
from ..board.page import Page
from ..board.rota import Rota
from ..board.text import listed, tag
from ..relevance.budget import Purse
from ..relevance.explainer import Explainer
from ..relevance.study import Study
from ..tasks.names import ClassNames
from .concept_log import MOST_PICTURED
from .monitor import is_final

_SWAPS_AT_THE_END = 320
_TURNS = "classes take turns at the bias test; budget=None or trainer.validate tests all at once"
_BOXES = "whole boxes are swapped, so context inside a box goes unnoticed; instance masks show it"
_MOST_SPELLED_OUT = 5


class SwapLog:
    """``criteria`` are those of the latest validation."""

    def __init__(
        self,
        threshold: float,
        tolerance: float,
        max_swaps: int | None,
        seed: int,
        pictured: int | None,
    ) -> None:
        self.criteria = Criteria(threshold, tolerance, max_swaps or USUAL_SWAPS)
        self._max_swaps, self._seed, self._pictured = max_swaps, seed, pictured or MOST_PICTURED
        self.restore({})

    def restore(self, state: Mapping[str, Any]) -> None:
        self.standing, self._shown = Standing(state), Rota(state.get("shown", {}))

    def state(self) -> dict[str, Any]:
        return self.standing.state() | {"shown": dict(self._shown.last)}

    def most_swaps(self, is_thorough: bool) -> int:
        return self._max_swaps or (_SWAPS_AT_THE_END if is_thorough else USUAL_SWAPS)

    def add_to(
        self,
        page: Page,
        trainer: Any,
        study: Study,
        names: ClassNames,
        explainer: Explainer | None,
        purse: Purse,
        followed: Collection[str],
    ) -> tuple[list[Verdict], list[Verdict], list[Verdict]]:
        """Returns all verdicts, the fresh ones, and those whose alerts start or clear."""
        purse = purse if self._max_swaps is None else Purse()
        # A cap that cannot be paid for would only take risk from the rounds that can.
        is_thorough = is_final(trainer) and purse.left >= SWAP * _SWAPS_AT_THE_END
        self.criteria = replace(self.criteria, max_swaps=self.most_swaps(is_thorough))
        order = self.standing.longest_waiting(study.bank.picks)
        needed = {label for label in order if _is_followed(names[label], followed)}
        # A release check depends on nothing that came before it.
        held = self.standing.open if trainer.state.fn == "fit" else ()
        turns = Turns(purse, order, needed | self.standing.unconfirmed(), held)
        inquiry = Inquiry(study, self.criteria, names, explainer, turns, self._seed)
        fresh = inquiry.verdicts
        verdicts = self.standing.completed(fresh, inquiry.waiting)
        changed = changes(fresh, self.standing.open)
        page.news += map(announcement, changed)
        page.lines += [_TURNS] * bool(inquiry.waiting)
        if inquiry.swaps and not any(each.has_outlines for each in study.bank.samples.values()):
            page.lines.append(_BOXES)
        add_verdicts(page, verdicts, page.news)
        if is_final(trainer):
            older = [each for each in verdicts if each.status == "alert" and each not in changed]
            page.news += [f"alert still open: {each}" for each in older]
            page.news += _unsettled(verdicts)
            page.lines += [_left_over(verdicts, inquiry.waiting)] if inquiry.waiting else []
        page.scalars["cost/context_bias/swaps"] = inquiry.swaps
        alerts = {verdict.label: verdict for verdict in fresh if verdict.status == "alert"}
        labels = self._shown.order(alerts, [verdict.label for verdict in changed])
        shown = [alerts[k] for k in labels[: None if is_final(trainer) else self._pictured]]
        suspects = [each for each in _undecided(fresh) if each.reliance > self.criteria.threshold]
        _draw(page, study, inquiry, shown + suspects[: self._pictured * is_final(trainer)])
        purse.spent += sum(examples_price(alert.concepts) for alert in shown)
        if turns.needed:
            # Their cost returns at each validation. As a debt it would starve the other classes.
            purse.spent = min(purse.spent, max(0.0, purse.limit))
        self._shown.served(alert.label for alert in shown)
        return verdicts, fresh, changed


def _is_followed(name: str, followed: Collection[str]) -> bool:
    """A callback acts on its reliance, or on a figure that sums up all classes."""
    summaries = [each for each in followed if each.startswith("bias/") and each.count("/") == 1]
    return bool(summaries) or tag("bias", "reliance", name) in followed


def _undecided(verdicts: Sequence[Verdict]) -> list[Verdict]:
    """Those with figures, the largest reliance first."""
    tested = [each for each in verdicts if each.status == "undecided" and each.has_figures]
    return sorted(tested, key=lambda verdict: -verdict.reliance)


def _unsettled(verdicts: Sequence[Verdict]) -> list[str]:
    """The classes that were looked at, and are not known to be clean."""
    undecided = _undecided(verdicts)
    lines = [f"undecided: {each}" for each in undecided[:_MOST_SPELLED_OUT]]
    if others := listed([each.name for each in undecided[_MOST_SPELLED_OUT:]]):
        lines.append(f"also undecided: {others}")
    if untestable := listed([each.name for each in verdicts if each.status == "not testable"]):
        lines.append(f"not testable: {untestable}")
    return lines


def _left_over(verdicts: Sequence[Verdict], waiting: Sequence[Verdict]) -> str:
    labels = {verdict.label for verdict in waiting}
    never = listed([v.name for v in verdicts if v.label in labels and v.tested_at is None])
    return (
        f"{len(waiting)} classes were not tested on the final weights"
        + f", and {never} never" * bool(never)
        + ". Run trainer.validate to test them all"
    )


def _draw(page: Page, study: Study, inquiry: Inquiry, alerts: list[Verdict]) -> None:
    if alerts:
        colours = Colours.of(study.bank.samples)
        drawn = study.spread(
            lambda alert: evidence_rows(alert, inquiry.evidence(alert), colours), alerts, "Drawing"
        )
        for alert, rows in zip(alerts, drawn, strict=True):
            add_evidence(page, alert, rows)
