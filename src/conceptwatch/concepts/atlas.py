"""What a class's concepts respond to: their heatmaps, and their most relevant objects (RelMax)."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..isolation import isolated
from ..relevance.context import heatmap_context
from ..relevance.explainer import Explainer, Trace
from ..sampling import ObjectId, Sample, by_image
from ..tasks import Mask, Match
from .summary import Concept, ConceptId, ExplainedClass, matches_of

REFERENCES = 4
# An object of this share of its image is large, but has surroundings to see.
_READABLE_AREA = 0.3


@dataclass(frozen=True)
class Atlas:
    """One example of a class, and its whole explanation.

    For each concept: its figures, its ``heatmaps`` on the example, its context score ``here``, and
    crops of its most relevant objects.
    """

    photo: Any
    whole: Any
    concepts: Mapping[ConceptId, Concept]
    heatmaps: Mapping[ConceptId, Any]
    here: Mapping[ConceptId, float]
    references: Mapping[ConceptId, Sequence[Any]]


def make_atlases(
    explainer: Explainer,
    sample: Sample,
    classes: Mapping[int, ExplainedClass],
    wanted: Mapping[int, Sequence[ConceptId]],
    draw: Callable[[Tensor, Mask, Tensor | None], Any],
    crop: Callable[[Tensor, Tensor], Any],
) -> dict[int, Atlas]:
    """An atlas of the ``wanted`` concepts, by label.

    ``draw(image, region, heatmap)`` and ``crop(image, heatmap)`` make small pictures at once, so
    that memory does not depend on the size of the images.
    """
    examples = {
        label: min(classes[label].objects, key=lambda o: abs(sample.area(o) - _READABLE_AREA))
        for label in wanted
    }
    references = {
        (label, concept): classes[label].most_relevant(*concept)[:REFERENCES]
        for label, concepts in wanted.items()
        for concept in concepts
    }
    needs = defaultdict(set, {examples[label]: set(own) for label, own in wanted.items()})
    for (_, concept), objects in references.items():
        for each in objects:
            needs[each].add(concept)
    grouped = by_image(needs)

    def work(key: bytes) -> tuple[dict, dict, dict]:
        one, crops, heatmaps, wholes = sample.load([key]), {}, {}, {}
        image, trace = one.images[0], explainer.trace(one)
        for each, match in matches_of(trace, grouped[key]).items():
            is_example = each == examples[each.label]
            for concept, heat in concept_maps(trace, match, needs[each]).items():
                if each in references[each.label, concept]:
                    crops[each, concept] = crop(image, heat)
                if is_example:
                    here = float(heatmap_context(heat[None], match))
                    heatmaps[each, concept] = draw(image, match.region, heat), here
            if is_example:
                with isolated(sample.device):
                    whole = trace.attribution.heatmaps(match, {})[0]
                wholes[each] = draw(image, match.region, None), draw(image, match.region, whole)
        return crops, heatmaps, wholes

    results = sample.ranks.map(work, list(grouped), "Drawing")
    crops, heatmaps, wholes = ({k: v for r in results for k, v in r[n].items()} for n in range(3))

    def atlas(label: int, example: ObjectId) -> Atlas:
        concepts = wanted[label]
        return Atlas(
            photo=wholes[example][0],
            whole=wholes[example][1],
            concepts={c: classes[label].concept(*c) for c in concepts},
            heatmaps={c: heatmaps[example, c][0] for c in concepts},
            here={c: heatmaps[example, c][1] for c in concepts},
            references={
                c: [crops[o, c] for o in references[label, c] if (o, c) in crops] for c in concepts
            },
        )

    return {label: atlas(label, each) for label, each in examples.items() if each in wholes}


def concept_maps(
    trace: Trace, match: Match, concepts: Collection[ConceptId]
) -> dict[ConceptId, Tensor]:
    found: dict[ConceptId, Tensor] = {}
    with isolated(trace.like.device):
        known = trace.attribution.relevance([match])
        for layer in sorted({layer for layer, _ in concepts}):
            own = sorted(concept for concept in concepts if concept[0] == layer)
            channels = torch.tensor([channel for _, channel in own], device=trace.like.device)
            maps = trace.attribution.concept_heatmaps(match, layer, channels, known)
            found |= zip(own, maps, strict=True)
    return found
