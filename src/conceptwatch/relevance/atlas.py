"""What a class's concepts respond to: their heatmaps, and their most relevant objects (RelMax)."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from ..functional.context import object_context, relevance_share
from ..isolation import isolated
from ..tasks import Match, Sample
from ..tasks.bank import Pick
from .budget import HALF_A_PASS, RELEVANCE
from .explainer import Explainer, Trace
from .study import Study, by_image
from .summary import Concept, concept_of
from .survey import Measured, matches_of

Picture = TypeVar("Picture")
#: A layer and a channel.
Key = tuple[str, int]
REFERENCES = 4


@dataclass(frozen=True)
class Painter(Generic[Picture]):
    """Maps become small pictures at once, so memory does not depend on the images' size."""

    photo: Callable[[Sample, Match], Picture]
    heatmap: Callable[[Sample, Match, Tensor], Picture]
    crop: Callable[[Sample, Tensor], Picture]


@dataclass(frozen=True)
class Entry(Generic[Picture]):
    """``heatmap`` is on the class's example, and ``here`` is the context score there."""

    layer: str
    concept: Concept
    heatmap: Picture
    here: float
    references: Sequence[Picture]


@dataclass(frozen=True)
class Atlas(Generic[Picture]):
    """One example of a class with its whole explanation, and an entry for each concept."""

    photo: Picture
    whole: Picture
    entries: Sequence[Entry[Picture]]


def most_relevant(objects: Sequence[Measured], key: Key) -> list[Pick]:
    """The objects for which the concept has the largest share, from different images."""
    shares = {o.pick: float(relevance_share(o.scores.relevance[key[0]])[key[1]]) for o in objects}
    ranked = sorted((pick for pick in shares if shares[pick] > 0), key=lambda pick: -shares[pick])
    return [picks[0] for picks in by_image(ranked).values()][:REFERENCES]


def _readable(objects: Sequence[Measured]) -> Pick:
    """Large, but with surroundings to see."""
    return min(objects, key=lambda each: (abs(each.area - 0.3), each.pick)).pick


def atlas_price(objects: Sequence[Measured], keys: Sequence[Key]) -> float:
    references = [pick for key in keys for pick in most_relevant(objects, key)]
    return RELEVANCE.of({*references, _readable(objects)}) + HALF_A_PASS * len(references)


def draw_atlases(
    study: Study,
    explainer: Explainer,
    objects: Mapping[int, Sequence[Measured]],
    wanted: Mapping[int, Sequence[Key]],
    painter: Painter[Picture],
) -> dict[int, Atlas[Picture]]:
    """``objects`` and ``wanted`` are by label."""
    examples = {label: _readable(objects[label]) for label in wanted}
    references = {(k, key): most_relevant(objects[k], key) for k in wanted for key in wanted[k]}
    needs: dict[Pick, set[Key]] = defaultdict(set, {examples[k]: set(wanted[k]) for k in wanted})
    for (_, key), picks in references.items():
        for pick in picks:
            needs[pick].add(key)
    grouped = by_image(needs)

    def work(image: bytes) -> tuple[dict, dict, dict]:
        sample, crops, heatmaps, wholes = study.sample(image), {}, {}, {}
        trace = explainer.trace(sample)
        for pick, match in matches_of(trace, grouped[image]).items():
            is_example = pick == examples[pick.label]
            for key, heat in concept_maps(trace, match, needs[pick]).items():
                if pick in references[pick.label, key]:
                    crops[pick, key] = painter.crop(sample, heat)
                if is_example:
                    here = object_context(heat[None], match.background[None], ~match.valid[None])
                    heatmaps[pick, key] = painter.heatmap(sample, match, heat), float(here)
            if is_example:
                with isolated(study.device):
                    whole = trace.attribution.heatmaps(match, {})[0]
                wholes[pick] = painter.photo(sample, match), painter.heatmap(sample, match, whole)
        return crops, heatmaps, wholes

    shares = study.spread(work, list(grouped), "Drawing")
    crops, heatmaps, wholes = ({k: v for s in shares for k, v in s[n].items()} for n in range(3))

    def entry(label: int, key: Key) -> Entry[Picture]:
        concept = concept_of([each.scores for each in objects[label]], *key)
        shown = [crops[pick, key] for pick in references[label, key] if (pick, key) in crops]
        heatmap, here = heatmaps[examples[label], key]
        return Entry(key[0], concept, heatmap, here, shown)

    return {
        label: Atlas(wholes[pick][0], wholes[pick][1], [entry(label, key) for key in wanted[label]])
        for label, pick in examples.items()
        if pick in wholes
    }


def concept_maps(trace: Trace, match: Match, keys: Collection[Key]) -> dict[Key, Tensor]:
    found: dict[Key, Tensor] = {}
    with isolated(trace.like.device):
        known = trace.attribution.relevance([match])
        for layer in sorted({layer for layer, _ in keys}):
            own = sorted(key for key in keys if key[0] == layer)
            channels = torch.tensor([channel for _, channel in own], device=trace.like.device)
            maps = trace.attribution.concept_heatmaps(match, layer, channels, known)
            found |= zip(own, maps, strict=True)
    return found
