"""Faithfulness and complexity as scalars, a table and a plot for each layer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from PIL import Image
from torchmetrics import MeanMetric

from ..faithfulness.summary import MODES, LayerFaithfulness
from ..tasks.names import listed
from .summaries import Summaries
from .text import markdown, markdown_table, printable, score, tag

_SENTENCES = {
    "faithful": "{ranking} ranks the concepts of {layers} faithfully",
    "too few objects to know": "too few objects to know whether {ranking} is faithful in {layers}. "
    "Raise objects=",
    "no better than random": "{ranking} ranks the concepts of {layers} no better than random",
}


def add_faithfulness(
    summaries: Summaries, layers: Sequence[LayerFaithfulness], ranking: str
) -> None:
    rows = [
        [
            "layer",
            "objects",
            "flipping",
            "margin",
            "insertion",
            "margin",
            "concepts for 80%",
            "finding",
        ]
    ]
    for layer in layers:
        figures = {tag("complexity", layer.name, k): v for k, v in layer.complexity.items()}
        cells = [layer.name, str(len(layer.curves))]
        for mode, own in zip(MODES, (layer.flipping, layer.insertion), strict=True):
            figures |= {tag("faithfulness", layer.name, mode, k): v for k, v in own.items()}
            cells += [
                f"{score(own[key])} ± {score(own[f'{key}_error'])}"
                for key in ("normalised", "margin")
            ]
        summaries.scalars |= {
            name: value for name, value in figures.items() if math.isfinite(value)
        }
        rows.append([*cells, score(layer.complexity["share"]), layer.finding])
        if len(layer.curves):
            summaries.drawings.append(partial(_add_picture, summaries, layer, ranking))
    charts = [_chart(layer) for layer in layers if len(layer.curves)]
    summaries.parts["curves"] = {"ranking": ranking, "layers": charts}
    measured = [layer for layer in layers if math.isfinite(layer.flipping["margin"])]
    notes = []
    if measured:
        mean = MeanMetric(sync_on_compute=False)
        mean.update(torch.tensor([layer.flipping["margin"] for layer in measured]))
        summaries.scalars["faithfulness/margin"] = float(mean.compute())
    if not any(len(layer.curves) for layer in layers):
        notes.append("no faithfulness figures: the model finds none of the sampled objects")
    elif idle := listed([layer.name for layer in layers if layer not in measured]):
        notes.append(
            f"no faithfulness margin for {idle}: flipping all its concepts changes nothing"
        )
    for finding, sentence in _SENTENCES.items():
        if names := listed([layer.name for layer in measured if layer.finding == finding]):
            notes.append(sentence.format(ranking=ranking, layers=names))
    summaries.lines += notes
    meaning = f"Normalised areas for {ranking}, their margins over random, and standard errors."
    table = [markdown(meaning), markdown_table(rows)] if layers else []
    summaries.texts["faithfulness"] = "\n\n".join([*table, *map(markdown, notes)])


def _changes(layer: LayerFaithfulness) -> tuple[np.ndarray, np.ndarray]:
    """The mean change of the logit and its standard error: 2 (ranked, random) × 2 × points."""
    changes = (layer.curves - layer.curves[..., :1]).numpy()
    return changes.mean(0), changes.std(0) / math.sqrt(max(1, len(changes) - 1))


def _chart(layer: LayerFaithfulness) -> dict[str, object]:
    mean, error = _changes(layer)
    counts = np.unique(((mean.shape[2] - 1) * np.linspace(0, 1, 48) ** 1.5).round().astype(int))
    chart = {"name": layer.name, "objects": len(layer.curves), "counts": counts.tolist()}
    for place, (mode, figures) in enumerate(
        zip(MODES, (layer.flipping, layer.insertion), strict=True)
    ):
        curves = {
            "mean": mean[:, place, counts].tolist(),
            "error": error[:, place, counts].tolist(),
        }
        chart[mode] = {**figures, **curves}
    found = {"beats_random": layer.beats_random, "finding": layer.finding}
    return chart | found | {"complexity": layer.complexity}


def _add_picture(summaries: Summaries, layer: LayerFaithfulness, ranking: str) -> None:
    from matplotlib.backends.backend_agg import FigureCanvasAgg  # slow to import
    from matplotlib.figure import Figure

    figure = Figure((8, 3.2), dpi=100, layout="constrained")
    means, errors = _changes(layer)
    for place, (axes, verb) in enumerate(
        zip(figure.subplots(1, 2), ("flipped", "inserted"), strict=True)
    ):
        for side, (name, colour) in enumerate(((ranking, "#d9480f"), ("random", "#666666"))):
            mean, error = means[side, place], errors[side, place]
            axes.plot(mean, color=colour, label=name)
            axes.fill_between(
                range(len(mean)), mean - error, mean + error, color=colour, alpha=0.2, lw=0
            )
        axes.set(xlabel=f"concepts {verb}", ylabel="change of the logit", xmargin=0)
        axes.legend(frameon=False)
    figure.suptitle(f"{printable(layer.name)}, {len(layer.curves)} objects", parse_math=False)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    picture = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    summaries.pictures[tag("faithfulness", layer.name)] = picture
