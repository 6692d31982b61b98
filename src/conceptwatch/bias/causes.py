"""What lies behind an alert: the class that it leans on, its concepts, and examples."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..functional.context import relevance_share
from ..isolation import isolated
from ..relevance.atlas import concept_maps
from ..relevance.budget import CONTEXT_SCORES, HALF_A_PASS, RELEVANCE
from ..relevance.explainer import Explainer, Trace
from ..tasks import Match
from .audit import SwapTest
from .decision import FIRST_ROUND
from .pixels import grown
from .swaps import RIM, Side, Swap
from .trials import Bench, Trial, surroundings
from .verdict import Carrier

_EXPLAINED_SWAPS = 6
_SHOWN_SWAPS = 3
_CARRIERS = 3
# How much more often, or how much nearer, a class has to be on the controls to be a suspect.
_SUSPICIOUS = 0.15


@dataclass(frozen=True)
class View:
    """An image, the object's region on it, and the model's score for it."""

    image: Tensor
    region: Tensor
    score: float


@dataclass(frozen=True)
class Evidence:
    """One swap. ``heatmaps`` has one map for each carrier, on the control."""

    original: View
    control: View
    foreign: View
    heatmaps: Sequence[Tensor]


def leaned_on(bench: Bench, test: SwapTest) -> int | None:
    """The class whose pixels alone, taken from the control, cost at least half of the loss."""
    if test.neighbour is not None:
        return test.neighbour
    trials = test.trials[:FIRST_ROUND]

    def suspicion(trial: Trial) -> tuple[dict[int, float], dict[int, float]]:
        donors = bench.donors(trial.stage, bench.photo(trial.pick.image))
        control, foreign = (
            surroundings(
                donor, [side.targets[trial.pick.slot]], (side.backdrop != donor.image).any(0)
            )[0]
            for donor, side in zip(donors, _staged(bench, trial), strict=True)
        )
        return control, foreign

    oftener: Counter[int] = Counter()
    nearer: dict[int, float] = {}
    for sides in bench.map(suspicion, trials, "Looking for companions"):
        for sign, shares in zip((1, -1), sides, strict=True):
            for label, share in shares.items():
                oftener[label] += sign
                nearer[label] = nearer.get(label, 0) + sign * share
    gaps = {label: max(oftener[label], nearer[label]) / len(trials) for label in sorted(nearer)}
    suspects = [k for k in sorted(gaps, key=lambda k: -gaps[k])[:2] if gaps[k] >= _SUSPICIOUS]

    def without(trial: Trial) -> list[float]:
        swap, scores = _staged(bench, trial), []
        target = swap.control.targets[trial.pick.slot]
        donor = bench.donors(trial.stage, bench.photo(trial.pick.image))[0]
        for label in suspects:
            hole = grown(donor.region_of([label]), RIM) & ~target.region
            pixels = torch.where(hole, swap.foreign.backdrop, swap.control.image)
            prediction = bench.predict(bench.showing(trial.pick.image, pixels))
            scores += bench.scores_at(prediction, [target])
        return scores

    bench.purse.spent += len(trials) * (len(suspects) + HALF_A_PASS)
    control, foreign = map(sum, zip(*(bench.scores[trial] for trial in trials), strict=True))
    removed = bench.map(without, trials if suspects else [], "Removing companions")
    left = {label: sum(row[place] for row in removed) for place, label in enumerate(suspects)}
    guilty = [label for label in left if control - left[label] >= (control - foreign) / 2 > 0]
    return min(guilty, key=left.__getitem__, default=None)


def carriers(bench: Bench, test: SwapTest, explainer: Explainer) -> tuple[Carrier, ...]:
    """The concepts on the background whose share of the relevance falls most under the swap."""

    def compare(trial: Trial) -> dict[str, Tensor]:
        swap = _staged(bench, trial)
        trace, match = _explained(bench, explainer, trial, swap.control)
        if match is None:
            return {}
        relevance, context = trace.scores([match])
        falls = {name: relevance_share(rows[0]).nan_to_num() for name, rows in relevance.items()}
        del trace  # Two at once would double the peak of memory.
        trace, match = _explained(bench, explainer, trial, swap.foreign)
        for name, after in ({} if match is None else trace.relevance(match)).items():
            falls[name] = falls[name] - relevance_share(after).nan_to_num()
        return {name: torch.stack([falls[name], context[name][0]]).cpu() for name in falls}

    trials = _largest_losses(bench, test)[:_EXPLAINED_SWAPS]
    picks = [trial.pick for trial in trials]
    bench.purse.spent += CONTEXT_SCORES.of(picks) + RELEVANCE.of(picks)
    compared = [each for each in bench.study.spread(compare, trials, "Explaining swaps") if each]
    found = []
    for layer in compared[0] if compared else ():
        falls, contexts = torch.stack([each[layer] for each in compared]).nanmean(0).tolist()
        for index, (fall, context) in enumerate(zip(falls, contexts, strict=True)):
            if fall > 0 and context > 0.5:
                found.append(Carrier(layer, index, fall, context))
    return tuple(sorted(found, key=lambda each: -each.fall * each.context)[:_CARRIERS])


def examples(
    bench: Bench, test: SwapTest, explainer: Explainer | None, concepts: Sequence[Carrier]
) -> list[Evidence]:
    """The swaps with the largest losses."""
    shown = []
    for trial in _largest_losses(bench, test)[:_SHOWN_SWAPS]:
        source, swap = bench.photo(trial.pick.image), _staged(bench, trial)
        heatmaps = _heatmaps(bench, explainer, trial, swap.control, concepts) if explainer else []
        slot, scores = trial.pick.slot, bench.scores[trial]
        original = View(
            source.image, source.targets[slot].region, bench.sightings[trial.pick].score
        )
        control, foreign = (
            View(side.image, side.targets[slot].region, score)
            for side, score in zip(swap, scores, strict=True)
        )
        shown.append(Evidence(original, control, foreign, heatmaps))
    return shown


def _heatmaps(
    bench: Bench, explainer: Explainer, trial: Trial, side: Side, concepts: Sequence[Carrier]
) -> list[Tensor]:
    if not concepts:
        return []
    trace, match = _explained(bench, explainer, trial, side)
    keys = [(each.layer, each.index) for each in concepts]
    maps = {} if match is None else concept_maps(trace, match, keys)
    return [maps[key] for key in keys if key in maps]


def examples_price(concepts: Sequence[Carrier]) -> float:
    one = RELEVANCE.image + RELEVANCE.each + HALF_A_PASS * len(concepts)
    return _SHOWN_SWAPS * one if concepts else 0.0


def _largest_losses(bench: Bench, test: SwapTest) -> list[Trial]:
    """One swap an image."""
    ranked = sorted(test.trials, key=lambda trial: bench.scores[trial][1] - bench.scores[trial][0])
    first: dict[bytes, Trial] = {}
    for trial in ranked:
        first.setdefault(trial.pick.image, trial)
    return list(first.values())


def _staged(bench: Bench, trial: Trial) -> Swap:
    with isolated(bench.study.device):
        swap = bench.staged(trial.stage)
    assert swap is not None
    return swap


def _explained(
    bench: Bench, explainer: Explainer, trial: Trial, side: Side
) -> tuple[Trace, Match | None]:
    trace, target = (
        explainer.trace(bench.showing(trial.pick.image, side.image)),
        side.targets[trial.pick.slot],
    )
    return trace, bench.study.task.find(trace.prediction, target, bench.probabilities)
