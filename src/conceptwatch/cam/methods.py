"""The kinds of class activation map by name, and their maps for a batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, SupportsIndex

import torch
from torch import Tensor

from ..batching import to_host
from ..errors import SetupError
from ..isolation import full_precision, isolated
from ..model import FrozenModel
from ..relevance.splitting import RecordSizes
from ..tasks import Batch, Prediction
from ..tasks.rle import Size
from .activations import Frame, find_frame
from .backward import Labels, grad_cams, lrp_heatmaps
from .eigen import eigen_maps
from .inputs import CamBatch, CamInput, CamSettings
from .masking import AugmentedScoreCAM, CrownCAM, MaskingMethod, ScoreCAM, run_masked

MethodName = Literal[
    "crown_cam", "score_cam", "augmented_score_cam", "eigen_cam", "grad_cam", "lrp"
]


@dataclass(frozen=True)
class ImageMaps:
    """The model's own answer for one image, and each method's map for each label.

    ``blanks`` has, for each label, why a method's map is all zero.
    """

    prediction: Prediction
    probabilities: bool
    maps: dict[str, list[Tensor]]
    blanks: list[dict[str, str]]


def eigen_cams(batch: CamBatch, labels: Sequence[Labels]) -> list[list[Tensor]]:
    """The same for all classes."""
    task, size = batch.model.task, batch.frame.size
    objects = task.foreground(batch.predictions, size, batch.has_probabilities).to(batch.blank_map)
    with isolated(objects.device):
        maps = eigen_maps(list(batch.levels.maps.values()), batch.frame, objects)
    return [[cam] * len(own) for cam, own in zip(maps, labels, strict=True)]


_MASKING: dict[str, type[MaskingMethod]] = {
    "crown_cam": CrownCAM,
    "score_cam": ScoreCAM,
    "augmented_score_cam": AugmentedScoreCAM,
}
_FOR_A_BATCH: dict[str, Callable[[CamBatch, Sequence[Labels]], list[list[Tensor]]]] = {
    "eigen_cam": eigen_cams,
    "grad_cam": grad_cams,
    "lrp": lrp_heatmaps,
}
_BACKWARD = {"grad_cam", "lrp"}


def read_methods(methods: str | Sequence[str]) -> list[str]:
    names = [methods] if isinstance(methods, str) else list(dict.fromkeys(methods))
    known = (*_MASKING, *_FOR_A_BATCH)
    if not names or not set(names) <= set(known):
        raise SetupError(f"methods must be some of {known}, not {methods!r}.")
    return names


def check_label(label: object) -> None:
    if label is not None and not (isinstance(label, SupportsIndex) and label >= 0):  # type: ignore[operator]
        raise SetupError(f"label must be a class index, such as 1, not {label!r}.")


def compute_maps(
    model: FrozenModel,
    batch: Batch,
    layers: str | Sequence[str],
    methods: Sequence[str],
    labels: Sequence[Labels],
    settings: CamSettings,
) -> list[ImageMaps | None]:
    """``labels`` has each image's. One on which the model gives NaN or infinity has no maps."""
    batch = replace(batch, images=list(map(full_precision, batch.images)))

    @cache
    def frame(size: Size) -> Frame:
        one = next(each for each in batch if each.annotations[0].size == size)
        return find_frame(
            model.module, one.images[0], lambda x: next(model.predict(one.with_images(x[None])))
        )

    def work(part: slice) -> list[ImageMaps | None]:
        own = batch[part]
        size, needs_record = own.annotations[0].size, not _BACKWARD.isdisjoint(methods)
        passed = CamBatch(model, own, layers, frame(size), settings, needs_record)
        _check_labels(labels[part], passed.predictions[0].num_classes, model.task.has_boxes)
        if not any(passed.is_finite):
            return [None] * len(own)
        cheap = {k: _FOR_A_BATCH[k](passed, labels[part]) for k in methods if k not in _MASKING}
        images = [CamInput(passed, n) if ok else None for n, ok in enumerate(passed.is_finite)]
        del passed  # The masked images need its memory.
        return [
            _maps_of(image, wanted, methods, {k: v[place] for k, v in cheap.items()})
            if image
            else None
            for place, (image, wanted) in enumerate(zip(images, labels[part], strict=True))
        ]

    # TF32 does no harm to the score of a masked image.
    parts = model.call(lambda: RecordSizes(model.device).map(work, batch), tf32=True)
    return [each for part in parts for each in part]


def _maps_of(
    image: CamInput, labels: Labels, methods: Sequence[str], known: dict[str, list[Tensor]]
) -> ImageMaps:
    masking = {name: _MASKING[name](image, labels) for name in methods if name in _MASKING}
    maps = known | dict(zip(masking, run_masked(image, [*masking.values()]), strict=True))
    has_values = to_host([torch.stack(maps[name]).flatten(1).any(1) for name in masking])
    blanks: list[dict[str, str]] = [{} for _ in labels]
    for (name, method), own in zip(masking.items(), has_values, strict=True):
        for place in (~own).nonzero()[:, 0].tolist():
            if reason := method.why_blank(place):
                blanks[place][name] = reason
    ordered = {name: maps[name] for name in methods}
    return ImageMaps(image.prediction, image.has_probabilities, ordered, blanks)


def _check_labels(labels: Sequence[Labels], outputs: int | None, has_boxes: bool) -> None:
    given = {label for own in labels for label in own if label is not None}
    if outputs == 1 and 0 in given and not has_boxes:
        raise SetupError(
            "The model has one output, whose class is 1, and the background has no map of its own. "
            "Pass label=1."
        )
    if outputs and (unknown := given - set(range(max(2, outputs)))):
        raise SetupError(f"label is {unknown.pop()}, but the model has {outputs} outputs.")
