"""Class activation maps side by side, and their CAMIoU."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from PIL import Image
from torch import Tensor

from ..cam.coverage import Coverage, Figures, mean_figures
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
        caption = "blank" if method in shown.blanks else f"FG {fg}, BG {bg}"
        tiles.append((boxed(scene.heatmap(cam, power=1.5)), f"{method}: {caption}"))
    return Row("all classes" if shown.label is None else names[shown.label], tiles)


def add_cams(
    summaries: Summaries,
    figures: Figures,
    by_class: Mapping[str, Figures],
    rows: Sequence[Row],
    is_capped: bool,
) -> None:
    if not figures:
        return

    def logged(method: str) -> str:
        return "crown_cam_capped" if is_capped and method == "crown_cam" else method

    table = [["method", "class", "CAMIoU FG (higher is better)", "CAMIoU BG (lower is better)"]]
    for name, own in [(None, figures), *by_class.items()]:
        for method, sides in own.items():
            path = [logged(method)] if name is None else [logged(method), name]
            known = {side: value for side, value in sides.items() if not math.isnan(value)}
            summaries.scalars |= {tag("camiou", *path, side): v for side, v in known.items()}
            table.append([logged(method), name or "all", *map(score, sides.values())])
    summaries.texts["camiou"] = markdown_table(table)
    summaries.pictures["cams"] = sheet(rows)
    summaries.parts["cams"] = {
        "figures": {logged(method): sides for method, sides in figures.items()},
        "classes": [[name, [*own.values()]] for name, own in by_class.items()],
        "rows": [{"title": row.title, "tiles": row.tiles} for row in rows],
    }
