"""``CAMMonitor``: how well class activation maps cover the objects."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from lightning.pytorch import Trainer

from ..board.cams import MOST_ROWS, add_cams, cam_row
from ..board.summaries import Summaries
from ..board.text import tag
from ..board.tiles import Row
from ..cam.backward import Labels
from ..cam.coverage import Coverage, Figures, coverages, mean_figures
from ..cam.default_layers import default_layers
from ..cam.inputs import CamSettings
from ..cam.methods import MethodName, check_label, compute_maps, read_methods
from ..distributed import Ranks
from ..errors import require_counts
from ..functional.camiou import check_threshold
from ..model import FrozenModel
from ..network import Layers
from ..sampling import Sample
from ..sampling.colours import Bands, sample_colours
from ..sampling.sample import group_by
from ..tasks import Annotation, Batch, Task
from ..tasks.names import ClassNames, listed
from .monitor import Monitor

# Crown-CAM runs a detector hundreds of times an image.
_IMAGES, _CROWN_IMAGES = 4, 2
_IMAGES_AT_ONCE = 4
# An object of this share of its image is large, but has surroundings to see.
_READABLE_AREA = 0.2


class CAMMonitor(Monitor):
    """Logs CAMIoU for several kinds of class activation map, and draws them side by side.

    A detector gets one map an image, and a segmentation model one for each labelled class.

    Args:
        class_names: as for ``ContextBiasMonitor``, and by default another monitor's.
        model: likewise.
        task: likewise.
        layers: as in ``cw.cam.compute``.
        methods: likewise. By default Score-CAM, Eigen-CAM, Grad-CAM and, for a detector, Crown-CAM.
        label: map only this class.
        include_background: map class 0 of a segmentation model too, and count it in the means.
        images: how many validation images to map. They are the same each time, and show as many
            classes as they can. By default 4, or 2 with Crown-CAM.
        channels: at most so many masked passes an image. That gives other maps than the papers',
            and Crown-CAM's is then logged as ``crown_cam_capped``.
        threshold: as in ``CAMIoU``.
        batch_size: as in ``cw.cam.compute``.
        bands: as for ``ContextBiasMonitor``, and by default that one's.
        every_n_epochs: in ``fit``, measure only in every n-th epoch, and the final weights.
        budget: as for ``ContextBiasMonitor``.

    Attributes:
        figures: the latest measurement's ``fg`` and ``bg`` for each method.
        class_figures: the same for each label that has maps of its own.

    Example:
        >>> import lightning
        >>> trainer = lightning.Trainer(callbacks=[CAMMonitor(images=8)], logger=False)
    """

    key = "cam"
    prefixes = ("camiou/",)

    def __init__(
        self,
        class_names: Sequence[str] | Mapping[int, str] | None = None,
        *,
        model: str | None = None,
        task: Task | None = None,
        layers: str | Sequence[str] | None = None,
        methods: MethodName | Sequence[MethodName] | None = None,
        label: int | None = None,
        include_background: bool = False,
        images: int | None = None,
        channels: int | None = None,
        threshold: float = 0.4,
        batch_size: int | None = None,
        bands: Bands | None = None,
        every_n_epochs: int = 1,
        budget: float | None = 0.05,
    ) -> None:
        super().__init__(class_names, model, task, layers, every_n_epochs, budget)
        require_counts(images=images)
        check_threshold(threshold)
        check_label(label)
        self._methods = None if methods is None else read_methods(methods)
        self._label, self._images, self._threshold = label, images, threshold
        self._include_background, self.bands = include_background, bands
        self._settings = CamSettings(channels, batch_size=batch_size)

    @property
    def state_key(self) -> str:
        given = {"methods": self._methods, "layers": self._given_layers, "label": self._label}
        return str(self._generate_state_key(**given))

    def _forget(self) -> None:
        self.figures: Figures = {}
        self.class_figures: dict[int, Figures] = {}

    @property
    def sampled_per_class(self) -> int:
        return self._images or _IMAGES

    def _methods_for(self, task: Task) -> Sequence[str]:
        usual = ["score_cam", "eigen_cam", "grad_cam"]
        return self._methods or (["crown_cam", *usual] if task.has_boxes else usual)

    def _labels_for(self, task: Task, annotation: Annotation) -> Labels:
        if task.has_boxes or self._label is not None:
            return [self._label]
        # Where each class is a yes or no of its own, class 0 is an object like any other.
        takes_all = self._include_background or annotation.multilabel
        return [label for label in annotation.labels if label or takes_all]

    def _check(
        self, model: FrozenModel, one: Batch, layers: Layers
    ) -> tuple[Layers, Sequence[str]]:
        layers = list(layers or default_layers(model, one))
        quick = CamSettings(channels=2, batch_size=2)
        compute_maps(model, one, layers, self._methods_for(model.task), [[self._label]], quick)
        return layers, layers

    def _measure(self, trainer: Trainer, model: FrozenModel, sample: Sample) -> Summaries:
        task, names = model.task, self.collector.reader.names
        count = self._images or (
            _CROWN_IMAGES if "crown_cam" in self._methods_for(task) else _IMAGES
        )
        sample = sample.narrowed(self.sampled_per_class)
        colours = sample_colours(sample, self._bands)

        def work(own: list[bytes]) -> tuple[list[Coverage], list[Row], int, int]:
            images, passes = self._coverages(model, sample.load(own), sample.ranks)
            rows = [
                cam_row(sample.store.load([key]).images[0], _most_readable(found), names, colours)
                for key, found in zip(own, images, strict=True)
                if found and key in keys[:MOST_ROWS]
            ]
            light = [
                replace(e, maps={}, region=e.region[:0].clone()) for one in images for e in one
            ]
            return light, rows, passes, images.count([])

        # The sample has images of every class, so it has some with objects if there are any.
        annotations = ((key, sample.store.annotation(key)) for key in sample.info)
        usable = ((key, each.labels) for key, each in annotations if self._labels_for(task, each))
        keys = sample.ranks.gather(lambda: _most_varied(usable, count))[0]
        batches = sample.batches(keys, lambda key: key, lambda size: _IMAGES_AT_ONCE)
        results = sample.ranks.map(work, batches, "Mapping")
        summaries = Summaries()
        by_label = group_by((each for result in results for each in result[0]), lambda c: c.label)
        found = {
            k: [c.metrics for c in own]
            for k, own in by_label.items()
            if any(c.is_found for c in own)
        }
        self.figures = mean_figures([metrics for own in found.values() for metrics in own])
        self.class_figures = {k: mean_figures(found[k]) for k in sorted(found.keys() - {None})}
        if not_finite := sum(result[3] for result in results):
            summaries.lines.append(
                f"no maps for {not_finite} images: the model gives NaN or infinity"
            )
        if missed := listed([_named(k, names) for k in by_label if k not in found]):
            summaries.lines.append(
                f"no CAMIoU for {missed}: the model finds none in the mapped images"
            )
        blanks = Counter(
            pair for own in by_label.values() for c in own for pair in c.blanks.items()
        )
        for (method, reason), maps in blanks.items():
            summaries.lines.append(f"{method} is blank in {maps} of its maps: {reason}")
        if not keys:
            summaries.lines.append("no CAMIoU: the sampled images have no labelled objects")
        add_cams(
            summaries,
            self.figures,
            {names[label]: figures for label, figures in self.class_figures.items()},
            [row for result in results for row in result[1]],
            is_capped=self._settings.channels is not None,
        )
        summaries.scalars[tag("cost", self.key, "masked_images")] = sum(each[2] for each in results)
        return summaries

    def _coverages(
        self, model: FrozenModel, batch: Batch, ranks: Ranks
    ) -> tuple[list[list[Coverage]], int]:
        """For each image one for each map, and how many masked images they took."""
        assert self._layers is not None
        task, passes = model.task, 0
        labels = [self._labels_for(task, annotation) for annotation in batch.annotations]

        def count(images: int) -> None:
            nonlocal passes
            passes += images
            advance(images)

        with ranks.progress("Masked images", 0) as advance:
            settings = replace(self._settings, progress=count)
            maps = compute_maps(
                model, batch, self._layers, self._methods_for(task), labels, settings
            )
        return [
            coverages(task, annotation, found, own, self._threshold) if found else []
            for annotation, found, own in zip(batch.annotations, maps, labels, strict=True)
        ], passes


def _most_varied(images: Iterable[tuple[bytes, Sequence[int]]], count: int) -> list[bytes]:
    """The first images that each add a class, and then the first of the others."""
    seen, adding, others = set[int](), list[bytes](), list[bytes]()
    for key, labels in images:
        (others if seen.issuperset(labels) else adding).append(key)
        seen.update(labels)
        if len(adding) == count:
            break
    return (adding + others)[:count]


def _most_readable(found: Sequence[Coverage]) -> Coverage:
    return min(found, key=lambda c: (not c.is_found, abs(c.region.float().mean() - _READABLE_AREA)))


def _named(label: int | None, names: ClassNames) -> str:
    return "any class" if label is None else names[label]
