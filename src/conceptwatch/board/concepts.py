"""Each class's concepts as scalars, text, a picture and parts of the tab."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple

from PIL import Image

from ..relevance.atlas import Atlas, Entry, Painter
from ..relevance.summary import ClassConcepts
from ..relevance.survey import Survey
from ..tasks.names import ClassNames
from .colours import Colours
from .page import Page
from .tables import concept_rows, overview_rows
from .text import listed, markdown, markdown_table, score, tag
from .tiles import Row, Scene, crop, sheet, square

_CHARTED_CONCEPTS = 16


def painter(colours: Colours) -> Painter[Image.Image]:
    return Painter(
        lambda sample, match: Scene(colours(sample.image), match.region).photo(),
        lambda sample, match, heat: Scene(colours(sample.image), match.region).heatmap(heat),
        lambda sample, heat: crop(colours(sample.image), heat),
    )


def add_concepts(
    page: Page,
    survey: Survey,
    names: ClassNames,
    atlases: Mapping[int, Atlas[Image.Image]],
    waiting: Sequence[int],
) -> None:
    """``waiting`` has the labels whose turn it was not."""
    notes = _notes(survey, names)
    page.lines += notes
    overview = [markdown(note) for note in notes]
    if survey.classes:
        meaning = "Context scores: the share of each layer's relevance that lies on the background."
        overview = [meaning, markdown_table(overview_rows(survey.classes)), *overview]
    page.texts["context"] = "\n\n".join(overview)
    page.parts["classes"] = [[k, names[k]] for k in sorted([*survey.objects, *waiting])]
    for found in survey.classes:
        for layer in found.layers:
            if not math.isnan(layer.context):
                page.scalars[tag("context", layer.name, found.name)] = layer.context
        layers = survey.summary(found.label, _CHARTED_CONCEPTS).layers
        page.parts[f"concepts/{found.label}"] = {
            "objects": found.objects,
            "layers": [
                {
                    "name": each.name,
                    "context": each.context,
                    "concepts": [*map(astuple, each.concepts)],
                }
                for each in layers
            ],
        }
        if found.label in atlases:
            _add_atlas(page, found, atlases[found.label])


def _add_atlas(page: Page, found: ClassConcepts, atlas: Atlas[Image.Image]) -> None:
    name = tag("concepts", found.name)
    heading = f"**{markdown(found.name)}**, {found.objects} objects"
    page.texts[name] = f"{heading}\n\n{markdown_table(concept_rows(found))}"
    page.pictures[name] = atlas_picture(found, atlas)
    entries = [
        {"layer": e.layer, **vars(e.concept), "heatmap": e.heatmap, "references": e.references}
        for e in atlas.entries
    ]
    page.parts[f"atlas/{found.label}"] = {
        "photo": atlas.photo,
        "whole": atlas.whole,
        "entries": entries,
    }


def _notes(survey: Survey, names: ClassNames) -> list[str]:
    """What is absent, and why."""
    notes = []
    if not (survey.classes or survey.missed):
        notes.append("no context scores: the validation images have no labelled objects")
    if count := survey.not_finite:
        notes.append(f"the model's scores are NaN or infinite on {count} of the sampled images")
    if missed := listed([names[label] for label in survey.missed]):
        notes.append(f"no context scores for {missed}: the model finds none of the sampled objects")
    gaps = [c.name for c in survey.classes if any(math.isnan(each.context) for each in c.layers)]
    if unreached := listed(gaps):
        notes.append(
            f"context scores are absent for {unreached} in layers that no positive relevance "
            'reaches. For a class that rests on negative weights, try rule="gradient"'
        )
    return notes


def atlas_picture(found: ClassConcepts, atlas: Atlas[Image.Image]) -> Image.Image:
    """One row a layer. Beside each heatmap are crops of the concept's most relevant objects."""
    title = f"Share of relevance and context score: means over {found.objects} objects, and here"
    rows = [Row(title, [(atlas.photo, "labelled object"), (atlas.whole, "whole explanation")])]
    for layer in found.layers:
        tiles = [_tile(entry) for entry in atlas.entries if entry.layer == layer.name]
        summary = f"context {score(layer.context)}" if tiles else "no relevance reaches this layer"
        rows.append(Row(f"{layer.name}: {summary}", tiles))
    return sheet(rows)


def _tile(entry: Entry[Image.Image]) -> tuple[Image.Image, str]:
    concept, (width, height) = entry.concept, entry.heatmap.size
    references = square(entry.references, max(height, 128))
    tile = Image.new("RGB", (width + 2 + references.width, references.height), "white")
    tile.paste(entry.heatmap)
    tile.paste(references, (width + 2, 0))
    context = f"context {score(concept.context)}, here {score(entry.here)}"
    return tile, f"#{concept.index}  {concept.relevance:.1%}  {context}"
