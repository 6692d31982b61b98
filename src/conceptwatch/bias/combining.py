"""One verdict from all the tests of a class."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ..tasks.names import ClassNames
from .decision import WORST_LOSS, Criteria
from .swap_test import SwapTest
from .verdict import WHERE, Verdict

# The tests that can show a class to be clean. The others can only speak against that.
_PROVING = ("background", "synthetic")
_MANY = 1000


def decisive(tests: Sequence[SwapTest]) -> SwapTest | None:
    """The test whose figures are the class's reliance."""
    order = ("alert", "undecided", "clean")
    measured = [t for t in tests if t.name != "phantom" and not math.isnan(t.share)]
    telling = [t for t in measured if t.name in ("background", "neighbour") or t.status == "alert"]
    telling += [t for t in measured if t.name == "inner rim" and t.share > WORST_LOSS]
    return min(telling or measured, key=lambda t: (order.index(t.status), -t.share), default=None)


def combine(
    blank: Verdict, tests: Sequence[SwapTest], criteria: Criteria, names: ClassNames
) -> Verdict:
    """Any test's alert is an alert. Clean needs a test that proves it, and none that doubts it."""
    verdict = _with_figures(blank, tests, names)
    if any(test.status == "alert" for test in tests):
        return replace(verdict, status="alert")
    [proof] = (test for test in tests if test.name in _PROVING)
    doubts = [test for test in tests if test.status == "undecided"]
    doubts = [test for test in doubts if not test.is_for_alert]
    # Replacing the rim of a thin object is rough, and its noise alone is no ground for doubt.
    noise = {"rim": criteria.threshold, "inner rim": criteria.tolerance}
    doubts = [test for test in doubts if test.name not in noise or test.share > noise[test.name]]
    if proof.status == "clean" and not doubts:
        return replace(verdict, status="clean")
    if not doubts:
        status = "undecided" if verdict.has_figures else "not testable"
        return replace(verdict, status=status, reason=proof.obstacle)  # type: ignore[arg-type]
    doubt = max(doubts, key=lambda test: (bool(test.obstacle), test.objects_needed or 0))
    return replace(
        verdict,
        status="undecided",
        reason=_reason(doubt, criteria, names),
        objects_needed=None if doubt.obstacle else doubt.objects_needed,
    )


def _with_figures(verdict: Verdict, tests: Sequence[SwapTest], names: ClassNames) -> Verdict:
    for test in tests:
        if test.name == "phantom":
            verdict = replace(
                verdict,
                phantom=test.share,
                phantom_lower=test.lower,
                phantom_upper=test.upper,
                has_phantom=test.status == "alert",
            )
        elif test.name in _PROVING:
            verdict = replace(verdict, loss=test.loss)
    if (first := decisive(tests)) is None:
        return verdict
    others = sorted(tests, key=lambda test: test is not first)
    against = [t.neighbour for t in others if t.neighbour is not None and not math.isnan(t.share)]
    return replace(
        verdict,
        test=first.name,
        reliance=first.share,
        lower=first.lower,
        upper=first.upper,
        objects=first.objects,
        swaps=len(first.swaps),
        neighbours=tuple(names[label] for label in against if first.name == "neighbour"),
    )


def _reason(test: SwapTest, criteria: Criteria, names: ClassNames) -> str:
    if test.obstacle:
        against = "" if test.neighbour is None else f"against {names[test.neighbour]}, "
        return against + test.obstacle
    if test.name == "inner rim":
        return (
            f"it may need parts of its box ({test.share:.0%} of its score) that could be the "
            "object's or cling to it; a decision needs instance masks"
        )
    if test.name in ("place", "synthetic") and test.share > criteria.threshold:
        return (
            f"too few images lack it, and a loss of {test.share:.0%} {WHERE[test.name]} proves "
            "nothing; pass images without it as backgrounds="
        )
    doubt = {
        "phantom": f"its surroundings alone may bring up {test.share:.0%} of its score; ",
        "rim": f"it may lose {test.share:.0%} {WHERE['rim']}; ",
        "worst backgrounds": f"it may lose {test.share:.0%} on a few backgrounds; ",
    }.get(test.name, "")
    needed = test.objects_needed or math.inf
    more = f"about {needed} more" if needed <= _MANY else f"over {_MANY:,} more"
    objects = "object" if needed == 1 else "objects"
    is_capped = test.objects + needed > criteria.max_swaps // 2
    capped = " and a higher max_swaps" if is_capped else ""
    return f"{doubt}a decision needs {more} {objects}{capped}"
