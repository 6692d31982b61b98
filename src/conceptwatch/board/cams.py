"""Class activation maps side by side, and their CAMIoU."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from PIL import Image
from torch import Tensor

from ..cam.coverage import Coverage, mean_figures
from ..sampling.colours import Colours
from ..tasks.names import ClassNames
from .summaries import Summaries
from .text import markdown_table, score, tag
from .tiles import Row, Scene, sheet

MOST_ROWS = 6


def cam_row(image: Tensor, shown: Coverage, names: ClassNames, colours: Colours) -> Row:
    has_boxes = bool(len(shown.labelled) + len(shown.predicted))
    scene = Scene(colours(image), shown.region & (not has_boxes))

    def boxed(picture: Image.Image) -> Image.Image:
        return scene.with_boxes(picture, shown.labelled, "#0fa")

    photo = scene.with_boxes(boxed(scene.photo()), shown.predicted, "#f3f")
    tiles = [(photo, "green: labelled" + ", pink: predicted" * has_boxes)]
    figures = mean_figures([shown.metrics])
    for method, cam in shown.maps.items():
        fg, bg = map(score, figures[method].values())
        tiles.append((boxed(scene.heatmap(cam, power=1.5)), f"{method}: FG {fg}, BG {bg}"))
    return Row("all classes" if shown.label is None else names[shown.label], tiles)


def add_cams(
    summaries: Summaries, figures: Mapping[str, Mapping[str, float]], rows: Sequence[Row]
) -> None:
    if not figures:
        summaries.lines.append("no CAMIoU: the sampled images have no labelled objects")
        return
    table = [["method", "CAMIoU FG (higher is better)", "CAMIoU BG (lower is better)"]]
    for method, own in figures.items():
        summaries.scalars |= {
            tag("camiou", method, k): v for k, v in own.items() if not math.isnan(v)
        }
        table.append([method, *map(score, own.values())])
    summaries.texts["camiou"] = markdown_table(table)
    summaries.pictures["cams"] = sheet(rows[:MOST_ROWS])
    shown = [{"title": row.title, "tiles": row.tiles} for row in rows[:MOST_ROWS]]
    summaries.parts["cams"] = {"figures": figures, "rows": shown}
