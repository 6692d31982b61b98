"""``CAMMonitor``: how well class activation maps cover the objects."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice

from lightning.pytorch import Trainer

from ..board.cams import MOST_ROWS, add_cams, cam_row
from ..board.summaries import Summaries
from ..board.text import tag
from ..board.tiles import Row
from ..cam.coverage import Coverage, coverage, mean_figures
from ..cam.inputs import CamSettings, default_layer
from ..cam.methods import Labels, MethodName, check_label, compute_maps, read_methods
from ..distributed import Ranks
from ..errors import require_counts
from ..functional.camiou import check_threshold
from ..metrics import CAMIoU
from ..model import FrozenModel
from ..network import Layers
from ..sampling import Sample
from ..sampling.colours import sample_colours
from ..tasks import Annotation, Batch, Task
from .monitor import Monitor

_IMAGES = 4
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
        images: how many validation images to map. They are the same each time. By default 4.
        channels: how many masked passes an image. None is the papers' number, which is hundreds.
        threshold: as in ``CAMIoU``.
        batch_size: as in ``cw.cam.compute``.
        every_n_epochs: in ``fit``, measure only in every n-th epoch, and the final weights.
        budget: as for ``ContextBiasMonitor``.

    Attributes:
        figures: the latest measurement's ``fg`` and ``bg`` for each method.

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
        channels: int | None = 32,
        threshold: float = 0.4,
        batch_size: int | None = None,
        every_n_epochs: int = 1,
        budget: float | None = 0.05,
    ) -> None:
        super().__init__(class_names, model, task, layers, every_n_epochs, budget)
        require_counts(images=images)
        check_threshold(threshold)
        check_label(label)
        self._methods = None if methods is None else read_methods(methods)
        self._label, self._images, self._threshold = label, images or _IMAGES, threshold
        self._include_background = include_background
        self._settings = CamSettings(channels, batch_size=batch_size)

    @property
    def state_key(self) -> str:
        given = {"methods": self._methods, "layers": self._given_layers, "label": self._label}
        return str(self._generate_state_key(**given))

    def _forget(self) -> None:
        self.figures: dict[str, dict[str, float]] = {}

    @property
    def sampled_per_class(self) -> int:
        return self._images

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
        layers = list(layers or [default_layer(model, one)])
        quick = CamSettings(channels=2, batch_size=2)
        compute_maps(model, one, layers, self._methods_for(model.task), [self._label], quick)
        return layers, layers

    def _measure(self, trainer: Trainer, model: FrozenModel, sample: Sample) -> Summaries:
        sample, task = sample.narrowed(self._images), model.task
        colours, names = sample_colours(sample), self.collector.reader.names

        def work(key: bytes) -> tuple[list[Mapping[str, CAMIoU]], list[Row], int]:
            one = sample.load([key])
            found, passes = self._coverage(model, one, sample.ranks)
            shown = min(found, key=lambda c: abs(float(c.region.float().mean()) - _READABLE_AREA))
            is_drawn = key in keys[:MOST_ROWS]
            rows = [cam_row(one.images[0], shown, names, colours)] if is_drawn else []
            return [each.metrics for each in found], rows, passes

        # The sample has images of every class, so it has some with objects if there are any.
        annotations = ((key, sample.store.annotation(key)) for key in sample.info)
        usable = (key for key, each in annotations if self._labels_for(task, each))
        keys = sample.ranks.gather(lambda: list(islice(usable, self._images)))[0]
        results = sample.ranks.map(work, keys, "Mapping")
        self.figures = mean_figures([each for metrics, _, _ in results for each in metrics])
        summaries = Summaries()
        add_cams(summaries, self.figures, [row for _, rows, _ in results for row in rows])
        summaries.scalars[tag("cost", self.key, "masked_images")] = sum(n for _, _, n in results)
        return summaries

    def _coverage(self, model: FrozenModel, one: Batch, ranks: Ranks) -> tuple[list[Coverage], int]:
        """One for each map of an image, and how many masked images they took."""
        assert self._layers is not None
        [annotation], task, passes = one.annotations, model.task, 0
        labels, methods = self._labels_for(task, annotation), self._methods_for(task)

        def count(images: int) -> None:
            nonlocal passes
            passes += images
            advance(images)

        with ranks.progress("Masked images", 0) as advance:
            settings = replace(self._settings, progress=count)
            prediction, maps = compute_maps(model, one, self._layers, methods, labels, settings)
        found = []
        for place, label in enumerate(labels):
            own = {method: maps[method][place] for method in methods}
            found.append(coverage(task, annotation, prediction, label, own, self._threshold))
        return found, passes
