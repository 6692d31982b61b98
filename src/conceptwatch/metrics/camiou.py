"""CAMIoU as a Metric."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..functional.camiou import FIGURES, _cam_iou_compute, _cam_iou_update, check_threshold
from .base import ClassMetric


class CAMIoU(ClassMetric):
    """How well class activation maps cover the objects and spare the background (Crown-CAM).

    As input to ``forward`` and ``update`` it takes:

    - ``cams``: one map an image, height × width in [0, 1], as the functions of ``cw.cam`` give.
    - ``targets``: for each map a dict with ``boxes`` (xyxy in pixels, or ``tv_tensors``), or a
      mask that is 0 on the background.
    - ``labels``: the class that each map is for. Needed only with ``per_class``.

    The output is a dict of scalars, or of one value a class. ``fg`` is the mean intersection over
    union with the objects, and ``bg`` that with the background, where lower is better.

    Args:
        threshold: a pixel with at least this value counts as covered.
        ignore_index: the mask value of pixels that are neither object nor background.
        figure: give only this entry of the dict, which ``self.log`` then accepts.
        num_classes: one more than the highest label.
        per_class: give a value for each class.
        kwargs: further arguments of ``torchmetrics.Metric``.

    Attributes:
        left_out: for ``fg`` and ``bg``, the number of maps whose union was empty.

    Example:
        >>> CAMIoU()(torch.tensor([[[1.0, 0.5, 0.0, 0.0]]]), torch.tensor([[[1, 0, 0, 0]]]))
        {'fg': tensor(0.5000), 'bg': tensor(0.2500)}
    """

    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    left_out: Tensor

    def __init__(
        self,
        threshold: float = 0.4,
        ignore_index: int | None = None,
        figure: str | None = None,
        *,
        num_classes: int | None = None,
        per_class: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__((2, 2), num_classes, per_class, FIGURES, figure, **kwargs)
        check_threshold(threshold)
        self.threshold, self.ignore_index = threshold, ignore_index
        self._keep_apart(threshold, ignore_index)
        self.add_state("left_out", torch.zeros(2, dtype=torch.long), dist_reduce_fx="sum")

    def update(
        self, cams: Tensor | Sequence[Tensor], targets: Any, labels: Tensor | None = None
    ) -> None:
        """Add maps."""
        terms = _cam_iou_update(cams, targets, self.threshold, self.ignore_index)
        self._add(terms, labels)
        self.left_out += (terms[..., 1] == 0).sum(0).to(self.device)

    def _from_totals(self, totals: Tensor) -> dict[str, Tensor]:
        return _cam_iou_compute(totals)
