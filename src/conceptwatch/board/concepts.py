"""Each class's concepts as scalars, text, a picture and parts of the tab."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image

from ..concepts.atlas import Atlas, Reference
from ..concepts.summary import ClassConcepts, Concept
from .summaries import Summaries
from .tables import concept_rows, overview_rows
from .text import markdown, markdown_table, score, tag
from .tiles import Row, Scene, sheet, square, to_picture

CHARTED_CONCEPTS = 16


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
            if layer.sensitivity is not None and not math.isnan(layer.sensitivity):
                summaries.scalars[tag("sensitivity", layer.name, found.name)] = layer.sensitivity
        layers = [
            {
                "name": each.name,
                "context": each.context,
                "concepts": [[*_stored(c).values()] for c in each.concepts],
            }
            for each in found.layers
        ]
        summaries.parts[f"concepts/{found.label}"] = {"objects": found.objects, "layers": layers}


def add_atlas(summaries: Summaries, found: ClassConcepts, atlas: Atlas) -> None:
    name = tag("concepts", found.name)
    heading = f"**{markdown(found.name)}**, {found.objects} objects"
    summaries.texts[name] = f"{heading}\n\n{markdown_table(concept_rows(found))}"
    scene = Scene(atlas.photo, atlas.region)
    entries: dict[Any, dict[str, Any]] = {
        key: {"layer": key[0], **_stored(concept)}
        | {"heatmap": scene.heatmap(atlas.heatmaps[key]), **crops_of(atlas.references[key])}
        | {"alike": [other for other, first in atlas.alike.items() if first == key]}
        for key, concept in atlas.concepts.items()
        if key not in atlas.alike
    }
    part: dict[str, Any] = {
        "photo": scene.photo(),
        "whole": scene.heatmap(atlas.whole),
        "name": atlas.name,
    }
    summaries.parts[f"atlas/{found.label}"] = part | {"entries": [*entries.values()]}
    title = f"Share of relevance and context score: means over {found.objects} objects, and here"
    rows = [Row(title, [(part["photo"], atlas.name), (part["whole"], "whole explanation")])]
    for layer in found.layers:
        tiles = [
            _tile(own, atlas.here[key]) for key, own in entries.items() if key[0] == layer.name
        ]
        summary = f"context {score(layer.context)}" if layer.concepts else "no relevance reaches it"
        if layer.concepts and not tiles:
            summary += "; its concepts look the same as those above"
        rows.append(Row(f"{layer.name}: {summary}", tiles))
    summaries.pictures[name] = sheet(rows)


def _stored(concept: Concept) -> dict[str, float]:
    """A sensitivity that was not asked for is left out."""
    return {field: value for field, value in vars(concept).items() if value is not None}


def crops_of(references: Sequence[Reference]) -> dict[str, list[Any]]:
    pictures, names = [to_picture(crop) for crop, _ in references], [name for _, name in references]
    return {"references": pictures, "names": names}


def beside_crops(heatmap: Image.Image, crops: Sequence[Image.Image]) -> Image.Image:
    references = square(crops, max(heatmap.height, 2 * 96))
    tile = Image.new("RGB", (heatmap.width + 2 + references.width, references.height), "white")
    tile.paste(heatmap)
    tile.paste(references, (heatmap.width + 2, 0))
    return tile


def _tile(entry: Mapping[str, Any], here: float) -> tuple[Image.Image, str]:
    context = f"context {score(entry['context'])}, here {score(here)}"
    alike = f"; {len(entry['alike'])} more look the same" * bool(entry["alike"])
    caption = f"#{entry['index']}  {entry['relevance']:.1%}  {context}{alike}"
    return beside_crops(entry["heatmap"], entry["references"]), caption
