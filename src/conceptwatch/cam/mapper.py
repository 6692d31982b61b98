"""Makes one image's maps under several methods, and runs each masked image only once."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Literal, SupportsIndex, get_args

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import InterpolationMode, affine

from ..batching import BatchSize
from ..errors import SetupError
from ..isolation import isolated
from ..relevance.explainer import Explainer, Method, records_probabilities
from ..relevance.forward import Subject, full_precision
from ..relevance.layers import parse_layers
from ..relevance.outputs import in_unit_range, sums_to_one
from ..tasks import Prediction, Sample, Task
from .activations import Activations, Frame, capture, find_frame, find_pyramid, unit_range
from .backward import Backward
from .crown import SoftmaxSum, box_scores, kl_divergences, score_map
from .eigen import eigen_map

MethodName = Literal[
    "crown_cam", "score_cam", "augmented_score_cam", "eigen_cam", "grad_cam", "lrp"
]
#: For each method, one map (height × width) for each of the labels.
Maps = dict[str, list[Tensor]]
Labels = Sequence[int | None]

# Degrees of rotation, and shares of the width and height to move by.
_AUGMENTATIONS = ((15, 0, 0), (-15, 0, 0), (0, 0.1, 0), (0, -0.1, 0), (0, 0, 0.1), (0, 0, -0.1))
_MOST_AT_ONCE, _PIXELS_AT_ONCE = 4, 4 * 512 * 512


@dataclass(frozen=True)
class Settings:
    """The fields are the arguments of ``crown_cam`` with the same names."""

    channels: int | None = None
    variance: float = 0.7
    batch_size: int | None = None

    def __post_init__(self) -> None:
        counts = [count for count in (self.batch_size, self.channels) if count is not None]
        if (
            not all(isinstance(count, int) and count > 0 for count in counts)
            or not self.variance > 0
        ):
            raise SetupError(
                f"channels and batch_size must be whole numbers of at least 1, and variance more "
                f"than 0, but they are {self.channels}, {self.batch_size} and {self.variance}."
            )

    def images_at_once(self, size: tuple[int, int]) -> int:
        return self.batch_size or max(1, min(_MOST_AT_ONCE, _PIXELS_AT_ONCE // math.prod(size)))


def read_methods(methods: str | Sequence[str]) -> list[str]:
    names = [methods] if isinstance(methods, str) else list(methods)
    if not names or not set(names) <= set(get_args(MethodName)):
        raise SetupError(f"methods must be some of {get_args(MethodName)}, not {methods!r}.")
    return names


def check_label(label: object) -> None:
    if label is not None and not (isinstance(label, SupportsIndex) and label >= 0):  # type: ignore[operator]
        raise SetupError(f"label must be a class index, such as 1, not {label!r}.")


class Mapper:
    """``passes`` counts the masked images that have run, and ``progress`` is told of each batch."""

    def __init__(
        self,
        subject: Subject,
        task: Task,
        layers: str | Sequence[str] | None,
        settings: Settings,
        progress: Callable[[int], object] = int,
    ) -> None:
        self._subject, self._task, self._settings = subject, task, settings
        self.layers, self._progress = layers, progress
        self._batch_size = BatchSize(settings.batch_size or _MOST_AT_ONCE)
        self._squashed: bool | None = None
        self.passes = 0

    def maps(
        self, sample: Sample, methods: Collection[str], labels: Labels
    ) -> tuple[Prediction, Maps]:
        """The model's own answer too. A label of None stands for all classes."""
        device = sample.image.device
        with isolated(device):
            sample = replace(sample, image=full_precision(sample.image).clone())
            if self.layers is None:
                self.layers = [self._default_layer(sample)]
            predict = partial(self._subject.predict, self._task, sample)
            frame = self._subject.call(
                partial(find_frame, self._subject.model, sample.image, predict), device
            )
            prediction, maps = self._subject.call(
                partial(self._forward_maps, sample, frame, methods, labels), device
            )
            if {"grad_cam", "lrp"}.intersection(methods):
                backward = Backward(self._subject, self._task, sample, self.layers)
                if "grad_cam" in methods:
                    maps["grad_cam"] = [backward.grad_cam(label, frame) for label in labels]
                if "lrp" in methods:
                    maps["lrp"] = [backward.heatmap(label) for label in labels]
        return prediction, {method: maps[method] for method in methods}

    def _default_layer(self, sample: Sample) -> str:
        run = partial(self._subject.predict, self._task, sample)
        look = partial(find_pyramid, self._subject.modules, run)
        if pyramid := self._subject.call(look, sample.image.device):
            return pyramid
        explainer = Explainer(
            self._subject, self._task, None, Method.of("gradient"), after_norms=True
        )
        return explainer.watched(sample)[-1]

    def _observe(self, sample: Sample, frame: Frame) -> tuple[Prediction, Activations]:
        assert self.layers is not None
        modules, answers = self._subject.modules, []
        levels = capture(
            modules,
            parse_layers(self.layers, modules),
            lambda: answers.append(self._subject.predict(self._task, sample)),
        )
        if not all(tensor.isfinite().all() for tensor in (answers[0].scores, *levels)):
            raise SetupError(
                "The model's activations are NaN or infinite. Check the image and the weights."
            )
        return answers[0], Activations(levels, frame)

    def _forward_maps(
        self, sample: Sample, frame: Frame, methods: Collection[str], labels: Labels
    ) -> tuple[Prediction, Maps]:
        original, activations = self._observe(sample, frame)
        outputs = original.num_classes
        if outputs and (unknown := set(labels) - {None, *range(max(2, outputs))}):
            raise SetupError(f"label is {unknown.pop()}, but the model has {outputs} outputs.")
        masking = {"crown_cam", "score_cam"}.intersection(methods)
        if "augmented_score_cam" in methods:
            masking.add("score_cam")
        maps = self._masked_maps(sample, original, activations, masking, labels)
        if "augmented_score_cam" in methods:
            maps["augmented_score_cam"] = self._augmented(sample, frame, maps["score_cam"], labels)
        if "eigen_cam" in methods:
            maps["eigen_cam"] = [eigen_map(activations)] * len(labels)
        return original, maps

    def _chosen(
        self, activations: Activations, methods: Collection[str]
    ) -> dict[str, frozenset[int]]:
        """Crown-CAM takes the most distinct half of the maps, and Score-CAM all."""
        numbers, cap = activations.varying(), self._settings.channels
        if not methods or not numbers or (cap is None and "crown_cam" not in methods):
            return dict.fromkeys(methods, frozenset(numbers))
        order = kl_divergences(activations, numbers).argsort(descending=True, stable=True)
        half = sum(map(len, activations.levels)) // 2
        distinct = sorted(numbers[place] for place in order[: max(half, cap or 1)].tolist())
        if cap is None:
            return {m: frozenset(distinct if m == "crown_cam" else numbers) for m in methods}
        # Spread over the levels. The very most distinct maps are the coarsest level's borders.
        spread = frozenset(distinct[len(distinct) * step // cap] for step in range(cap))
        return dict.fromkeys(methods, spread)

    def _masked_maps(
        self,
        sample: Sample,
        original: Prediction,
        activations: Activations,
        methods: set[str],
        labels: Labels,
    ) -> Maps:
        task, like = self._task, activations.levels[0].new_zeros(sample.size)
        sums = {method: [SoftmaxSum(like) for _ in labels] for method in methods}
        boxes = [task.boxes(original, label) for label in labels if "crown_cam" in methods]
        if not any(len(found.scores) for found in boxes):
            methods = methods - {"crown_cam"}
        chosen = self._chosen(activations, methods)
        numbers = sorted(set().union(*chosen.values()))
        supports = self._supports(sample, original, labels) if "score_cam" in methods else []
        answers = self._masked_passes(sample, activations, numbers)
        for number, (activation, masked) in zip(numbers, answers, strict=True):
            for place, label in enumerate(labels):
                if number in chosen.get("score_cam", ()):
                    sums["score_cam"][place].add(supports[place](masked), activation)
                if number in chosen.get("crown_cam", ()):
                    found = task.boxes(masked, label)
                    scores = box_scores(boxes[place], found)
                    local = score_map(
                        found.corners[scores > 0],
                        scores[scores > 0],
                        sample.size,
                        self._settings.variance,
                    )
                    if local.any():
                        sums["crown_cam"][place].add(local, activation)
        return {method: [total.cam() for total in own] for method, own in sums.items()}

    def _supports(
        self, sample: Sample, original: Prediction, labels: Labels
    ) -> list[Callable[[Prediction], Tensor]]:
        scores = original.scores
        probabilities = original.holds_probabilities or (
            in_unit_range(scores) and (sums_to_one(scores) or self._is_squashed(sample))
        )
        return [self._task.support(original, label, probabilities) for label in labels]

    def _is_squashed(self, sample: Sample) -> bool:
        if self._squashed is None:
            self._squashed = records_probabilities(self._subject, self._task, sample)
        return self._squashed

    def _masked_passes(
        self, sample: Sample, activations: Activations, numbers: Sequence[int]
    ) -> Iterable[tuple[Tensor, Prediction]]:
        """Equation 2: each map, and the model's answer for the image multiplied by it."""

        def answers(maps: Tensor, part: slice) -> list[Prediction]:
            images = (unit_range(maps[part])[:, None] * sample.image).to(sample.image.dtype)
            return self._task.predict_all(self._subject.model, images, sample)

        for maps in activations.maps(numbers, self._settings.images_at_once(sample.size)):
            parts = self._batch_size.map(partial(answers, maps), len(maps))
            yield from zip(maps, chain.from_iterable(parts), strict=True)
            self.passes += len(maps)
            self._progress(len(maps))

    def _augmented(
        self, sample: Sample, frame: Frame, plain: list[Tensor], labels: Labels
    ) -> list[Tensor]:
        """The mean of Score-CAM on the image and on six turned or moved copies, each put back."""
        height, width = sample.size
        totals = torch.stack([*plain, torch.ones_like(plain[0])])
        warp = partial(affine, scale=1.0, shear=[0.0], interpolation=InterpolationMode.BILINEAR)
        for angle, across, down in _AUGMENTATIONS:
            move = [round(across * width), round(down * height)]
            copy = replace(sample, image=warp(sample.image, angle, move))
            maps = self._masked_maps(copy, *self._observe(copy, frame), {"score_cam"}, labels)
            stacked = torch.stack([*maps["score_cam"], torch.ones_like(plain[0])])
            totals += warp(stacked, -angle, [-move[0], -move[1]])
        return list(unit_range(totals[:-1] / totals[-1]))
