"""What a class's concepts respond to: their heatmaps, and their most relevant objects (RelMax)."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..batching import values_on_host
from ..relevance.context import heatmap_context
from ..relevance.explainer import Explainer
from ..relevance.trace import ConceptId, Trace
from ..sampling import ObjectId, Sample
from ..sampling.colours import Colours
from ..sampling.groups import scenes_of
from ..tasks.rle import decode_masks
from .crops import crop, look_alikes, shrunk
from .objects import Matches, map_objects
from .summary import Concept, ExplainedClass

REFERENCES = 4
# An object of this share of its image is large, but has surroundings to see.
_READABLE_AREA = 0.3

#: A crop, and the name of its image.
Reference = tuple[Tensor, str]


@dataclass(frozen=True)
class Atlas:
    """One example of a class, with its image's name and its whole explanation. All are small.

    For each concept: its figures, its ``heatmaps`` on the example, its context score ``here``, and
    the receptive fields of its most relevant neurons in different scenes. ``alike`` has, for one
    that shows the same as an earlier one, that one.
    """

    name: str
    photo: Tensor
    region: Tensor
    whole: Tensor
    concepts: Mapping[ConceptId, Concept]
    heatmaps: Mapping[ConceptId, Tensor]
    here: Mapping[ConceptId, float]
    references: Mapping[ConceptId, Sequence[Reference]]
    alike: Mapping[ConceptId, ConceptId]


def make_atlases(
    explainer: Explainer,
    sample: Sample,
    classes: Mapping[int, ExplainedClass],
    wanted: Mapping[int, Sequence[ConceptId]],
    colours: Colours,
) -> dict[int, Atlas]:
    """An atlas of the ``wanted`` concepts, by label."""
    scenes = scenes_of(sample.info)
    examples = {
        label: min(classes[label].objects, key=lambda o: abs(sample.area(o) - _READABLE_AREA))
        for label in wanted
    }
    references = {
        (label, concept): classes[label].most_relevant(*concept, scenes)[:REFERENCES]
        for label, concepts in wanted.items()
        for concept in concepts
    }
    cropped: dict[ObjectId, list[ConceptId]] = defaultdict(list)
    for (_, concept), objects in references.items():
        for each in objects:
            cropped[each].append(concept)

    def draw_examples(trace: Trace, matches: Matches) -> dict[Any, Tensor]:
        concepts = [[None, *wanted[each.label]] for each in matches]
        found: dict[Any, Tensor] = {}
        for (each, match), maps in zip(
            matches.items(), trace.heatmaps([*matches.values()], concepts), strict=True
        ):
            masks = decode_masks([match.region, match.background, match.valid], sample.device)
            found[each, "photo"] = shrunk(colours(trace.images[match.image]))
            found[each, "region"] = shrunk(masks[0])
            for concept, heatmap in maps.items():
                found[each, concept] = shrunk(heatmap)
                found[each, concept, "here"] = heatmap_context(heatmap, masks[1], masks[2])
        return values_on_host(found)

    def draw_crops(trace: Trace, matches: Matches) -> dict[Any, Tensor]:
        fields = trace.heatmaps([*matches.values()], [cropped[o] for o in matches], of_peaks=True)
        found: dict[Any, Tensor] = {}
        for (each, match), own in zip(matches.items(), fields, strict=True):
            shades = colours(trace.images[match.image])
            found |= {
                (each, concept, "crop"): crop(shades, field) for concept, field in own.items()
            }
        return values_on_host(found)

    parts = map_objects(explainer, sample, examples.values(), draw_examples, "Drawing")
    parts += map_objects(
        explainer, sample, cropped, draw_crops, "Cropping", lambda o: len(cropped[o])
    )
    drawn = {key: picture for part in parts for key, picture in part.items()}

    def atlas(label: int, example: ObjectId) -> Atlas:
        heatmaps = {concept: drawn[example, concept] for concept in wanted[label]}
        crops = {
            concept: [
                (drawn[each, concept, "crop"], sample.info[each.image].name)
                for each in references[label, concept]
                if (each, concept, "crop") in drawn
            ]
            for concept in heatmaps
        }
        return Atlas(
            name=sample.info[example.image].name,
            photo=drawn[example, "photo"],
            region=drawn[example, "region"],
            whole=drawn[example, None],
            concepts={concept: classes[label].concept(*concept) for concept in heatmaps},
            heatmaps=heatmaps,
            here={concept: float(drawn[example, concept, "here"]) for concept in heatmaps},
            references=crops,
            alike=look_alikes(heatmaps),
        )

    return {k: atlas(k, each) for k, each in examples.items() if (each, "photo") in drawn}
