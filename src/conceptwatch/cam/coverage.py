"""How well one image's maps cover its labelled objects."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..batching import to_host
from ..functional.regions import box_region
from ..metrics import CAMIoU
from ..tasks import Annotation, Detection, Task
from ..tasks.detection import CONFIDENT
from .backward import Labels
from .methods import ImageMaps

#: Each method's ``fg`` and ``bg``.
Figures = dict[str, dict[str, float]]

_IGNORED = 2


@dataclass(frozen=True)
class Coverage:
    """For one image and ``label``, on the host. By method: the map, and its own ``CAMIoU``.

    ``predicted`` has a detector's confident boxes (xyxy), and ``labelled`` the labelled ones.
    ``is_found`` says whether the model predicts anything that the maps could explain, and
    ``blanks`` why a method's map is all zero.
    """

    label: int | None
    region: Tensor
    labelled: Tensor
    predicted: Tensor
    is_found: bool
    blanks: Mapping[str, str]
    maps: Mapping[str, Tensor]
    metrics: Mapping[str, CAMIoU]


def coverages(
    task: Task, annotation: Annotation, found: ImageMaps, labels: Labels, threshold: float
) -> list[Coverage]:
    """One for each of the labels that were mapped."""
    said = [task.predicted_mask(found.prediction, k, found.probabilities).any() for k in labels]
    is_found, *stacks = to_host([torch.stack(each) for each in (said, *found.maps.values())])
    results, valid = [], annotation.valid.to_tensor()
    for place, label in enumerate(labels):
        labelled = predicted = torch.zeros(0, 4)
        if isinstance(task, Detection):
            # The paper's figures are for boxes, so instance masks are not used.
            slots = [slot for slot, own in enumerate(annotation.labels) if label in (None, own)]
            labelled = torch.from_numpy(annotation.boxes[slots])
            region = box_region(labelled, annotation.size)
            [boxes] = task.final_boxes([found.prediction], label)
            predicted = boxes.corners[boxes.scores >= CONFIDENT]
        else:
            region = annotation.region_of(() if label is None else [label]).to_tensor()
        maps = {method: stack[place] for method, stack in zip(found.maps, stacks, strict=True)}
        metrics = {method: _new_metric(threshold) for method in maps}
        for method, cam in maps.items():
            metrics[method].update([cam], [region.byte().where(valid, _IGNORED)])
        flags = bool(is_found[place]), found.blanks[place]
        results.append(Coverage(label, region, labelled, predicted, *flags, maps, metrics))
    return results


def mean_figures(parts: Sequence[Mapping[str, CAMIoU]]) -> Figures:
    """Over all these maps."""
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
