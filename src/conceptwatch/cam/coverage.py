"""How well one image's maps cover its labelled objects."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..functional.regions import box_region
from ..metrics import CAMIoU
from ..tasks import Annotation, Detection, Prediction, Task

_DRAWN_SCORE = 0.25
_IGNORED = 2


@dataclass(frozen=True)
class Coverage:
    """For one image and ``label``. By method: the map, and a ``CAMIoU`` that has seen only it.

    ``predicted`` has a detector's confident boxes (xyxy), and ``labelled`` the labelled ones.
    """

    label: int | None
    region: Tensor
    labelled: Tensor
    predicted: Tensor
    maps: Mapping[str, Tensor]
    metrics: Mapping[str, CAMIoU]


def coverage(
    task: Task,
    annotation: Annotation,
    prediction: Prediction,
    label: int | None,
    maps: Mapping[str, Tensor],
    threshold: float,
) -> Coverage:
    """``maps`` has each method's map for ``label``."""
    device = prediction.scores.device
    labelled = predicted = torch.zeros(0, 4)
    if isinstance(task, Detection):
        # The paper's figures are for boxes, so instance masks are not used.
        slots = [slot for slot, own in enumerate(annotation.labels) if label in (None, own)]
        labelled = torch.from_numpy(annotation.boxes[slots])
        region = box_region(labelled.to(device), annotation.size)
        boxes = task.final_boxes(prediction, label)
        predicted = boxes.corners[boxes.scores >= _DRAWN_SCORE]
    else:
        region = annotation.region_of(() if label is None else [label]).to_tensor(device)
    target = region.byte().where(annotation.valid.to_tensor(device), _IGNORED)
    metrics = {method: _new_metric(threshold) for method in maps}
    for method, cam in maps.items():
        metrics[method].update([cam], [target])
    return Coverage(label, region, labelled, predicted, maps, metrics)


def mean_figures(parts: Sequence[Mapping[str, CAMIoU]]) -> dict[str, dict[str, float]]:
    """Each method's ``fg`` and ``bg`` over all these maps."""
    figures = {}
    for method, first in parts[0].items() if parts else ():
        total = first.clone()
        for part in parts[1:]:
            total.merge_state(part[method])
        figures[method] = {key: float(value) for key, value in total.compute().items()}
    return figures


def _new_metric(threshold: float) -> CAMIoU:
    # The ranks exchange their metrics along with their faults, and not through torchmetrics.
    return CAMIoU(threshold, _IGNORED, sync_on_compute=False)
