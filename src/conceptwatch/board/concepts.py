"""Each class's concepts as scalars, text, a picture and parts of the tab."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import astuple

from PIL import Image
from torch import Tensor

from ..concepts.atlas import Atlas
from ..concepts.summary import ClassConcepts, ConceptId
from ..sampling.colours import Colours
from ..tasks import Mask
from .summaries import Summaries
from .tables import concept_rows, overview_rows
from .text import markdown, markdown_table, score, tag
from .tiles import Row, Scene, crop, sheet, square

CHARTED_CONCEPTS = 16


def draw_object(
    colours: Colours, image: Tensor, region: Mask, heatmap: Tensor | None
) -> Image.Image:
    scene = Scene(colours(image), region.to_tensor(image.device))
    return scene.photo() if heatmap is None else scene.heatmap(heatmap)


def draw_crop(colours: Colours, image: Tensor, heatmap: Tensor) -> Image.Image:
    return crop(colours(image), heatmap)


def add_concepts(
    summaries: Summaries, classes: Sequence[ClassConcepts], notes: Sequence[str]
) -> None:
    """``classes`` have the concepts for the tab's chart."""
    overview = [markdown(note) for note in notes]
    if classes:
        meaning = "Context scores: the share of each layer's relevance that lies on the background."
        overview = [meaning, markdown_table(overview_rows(classes)), *overview]
    summaries.texts["context"] = "\n\n".join(overview)
    summaries.parts["classes"] = [[found.label, found.name] for found in classes]
    for found in classes:
        for layer in found.layers:
            if not math.isnan(layer.context):
                summaries.scalars[tag("context", layer.name, found.name)] = layer.context
        layers = [
            {"name": each.name, "context": each.context, "concepts": [*map(astuple, each.concepts)]}
            for each in found.layers
        ]
        summaries.parts[f"concepts/{found.label}"] = {"objects": found.objects, "layers": layers}


def add_atlas(summaries: Summaries, found: ClassConcepts, atlas: Atlas) -> None:
    name = tag("concepts", found.name)
    heading = f"**{markdown(found.name)}**, {found.objects} objects"
    summaries.texts[name] = f"{heading}\n\n{markdown_table(concept_rows(found))}"
    summaries.pictures[name] = atlas_picture(found, atlas)
    entries = [
        {"layer": key[0], **vars(concept)}
        | {"heatmap": atlas.heatmaps[key], "references": atlas.references[key]}
        for key, concept in atlas.concepts.items()
    ]
    summaries.parts[f"atlas/{found.label}"] = {
        "photo": atlas.photo,
        "whole": atlas.whole,
        "entries": entries,
    }


def atlas_picture(found: ClassConcepts, atlas: Atlas) -> Image.Image:
    """One row a layer. Beside each heatmap are crops of the concept's most relevant objects."""
    title = f"Share of relevance and context score: means over {found.objects} objects, and here"
    rows = [Row(title, [(atlas.photo, "labelled object"), (atlas.whole, "whole explanation")])]
    for layer in found.layers:
        tiles = [_tile(atlas, key) for key in atlas.concepts if key[0] == layer.name]
        summary = f"context {score(layer.context)}" if tiles else "no relevance reaches this layer"
        rows.append(Row(f"{layer.name}: {summary}", tiles))
    return sheet(rows)


def _tile(atlas: Atlas, key: ConceptId) -> tuple[Image.Image, str]:
    concept, (width, height) = atlas.concepts[key], atlas.heatmaps[key].size
    references = square(atlas.references[key], max(height, 128))
    tile = Image.new("RGB", (width + 2 + references.width, references.height), "white")
    tile.paste(atlas.heatmaps[key])
    tile.paste(references, (width + 2, 0))
    context = f"context {score(concept.context)}, here {score(atlas.here[key])}"
    return tile, f"#{concept.index}  {concept.relevance:.1%}  {context}"
