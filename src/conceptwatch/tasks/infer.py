"""Tells the task from the targets."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ..errors import SetupError
from .base import Task
from .batch import Batch
from .detection import Detection
from .forms import describe, has_boxes, has_planes
from .libraries import ask_libraries
from .segmentation import Segmentation


def infer_task(targets: Any, module: nn.Module) -> Task:
    first = targets[0] if isinstance(targets, list | tuple) and targets else targets
    if isinstance(targets, Tensor) and targets.ndim == 1:
        raise SetupError(
            f"The targets {describe(targets)} are a classifier's. Classifiers are not supported, "
            "only segmentation and detection models."
        )
    if has_boxes(first) or (isinstance(targets, Tensor) and targets.shape[1:] == (6,)):
        return Detection()
    if isinstance(first, Tensor) or has_planes(first):
        options = ask_libraries(lambda library: library.segmentation_options(module))
        return Segmentation(**options or {})
    raise SetupError(
        f"The targets {describe(targets)} are neither masks nor dicts with 'boxes'. Convert them "
        "with task=cw.Segmentation(batch=...) or task=cw.Detection(batch=...)."
    )


def task_of_output(model: nn.Module, images: Tensor, batch: Batch) -> Task:
    """For when there are no targets to tell it."""
    output = Detection().run(model, images, batch)
    frames = [each.frame for each in batch.annotations]
    if ask_libraries(lambda library: library.detections(output, model, frames)):
        return Detection()
    first = output[0] if isinstance(output, list | tuple) and output else output
    has_grid = isinstance(first, Tensor) and first.ndim == 3 and first.shape[1:] != images.shape[2:]
    has_queries = isinstance(first, Mapping) and "pred_boxes" in first
    return Detection() if has_boxes(first) or has_grid or has_queries else Segmentation()


def check_task(task: Any) -> None:
    if task is not None and not isinstance(task, Task):
        raise SetupError(f"task must be cw.Segmentation(...) or cw.Detection(...), not {task!r}.")
