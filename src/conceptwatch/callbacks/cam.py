"""``CAMMonitor``: how well class activation maps cover the objects."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..board.cams import add_cams, cam_row, mean_figures
from ..board.colours import Colours
from ..board.page import Page
from ..board.text import tag
from ..board.tiles import Row
from ..cam.coverage import coverage
from ..cam.mapper import Mapper, MethodName, Settings, check_label, read_methods
from ..functional.camiou import check_threshold
from ..relevance.budget import HALF_A_PASS
from ..relevance.forward import Subject
from ..relevance.study import Outcome, Study
from ..tasks import Sample, Task
from ..tasks.names import ClassNames
from .console import counter
from .monitor import Monitor, require_counts_if_given

_MOST_IMAGES = 4
# For the budget: an image's passes without masks, and how many rounds of masks a method runs.
_PLAIN_PASSES, _ALL_CHANNELS = 4, 512
_MASKED_ROUNDS = {"crown_cam": 1, "score_cam": 1, "augmented_score_cam": 7}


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
        images: how many validation images to map. They are the same each time. By default 4, or
            in ``fit`` as many as the budget pays for.
        channels: how many masked passes an image. None is the papers' number, which is hundreds.
        threshold: as in ``CAMIoU``.
        batch_size: as in ``cw.cam.compute``.
        every_n_epochs: in ``fit``, measure only in every n-th epoch and in the last.
        budget: as for ``ContextBiasMonitor``.

    Attributes:
        figures: the latest validation's ``fg`` and ``bg`` for each method.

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
        images: int | None = None,
        channels: int | None = 32,
        threshold: float = 0.4,
        batch_size: int | None = None,
        every_n_epochs: int = 1,
        budget: float | None = 0.08,
    ) -> None:
        super().__init__(class_names, model, task, layers, every_n_epochs, budget)
        require_counts_if_given(images=images)
        check_threshold(threshold)
        check_label(label)
        self._methods = None if methods is None else read_methods(methods)
        self._label, self._images, self._threshold = label, images, threshold
        self._settings = Settings(channels, batch_size=batch_size)
        self._forget()

    @property
    def state_key(self) -> str:
        given = {"methods": self._methods, "layers": self._given_layers, "label": self._label}
        return str(self._generate_state_key(**given))

    def _forget(self) -> None:
        self.figures: dict[str, dict[str, float]] = {}

    def _objects_needed(self, trainer: Any) -> int:
        return self._images or _MOST_IMAGES

    def _chosen_images(self, study: Study, methods: Sequence[str]) -> list[bytes]:
        images = study.bank.images[: self._images or _MOST_IMAGES]
        if self._images is None and images:
            is_one_map = study.task.has_boxes or self._label is not None
            maps = 1 if is_one_map else len(study.bank.labels_in(images[0]))
            rounds = max(_MASKED_ROUNDS.get(method, 0) for method in methods)
            masked = rounds * (self._settings.channels or _ALL_CHANNELS)
            price = _PLAIN_PASSES + HALF_A_PASS * maps + masked
            images = images[: int(max(1, min(len(images), self._purse.steady / price)))]
            self._purse.spent += price * len(images)
        return images

    def _methods_for(self, task: Task) -> Sequence[str]:
        return self._methods or ["crown_cam"] * task.has_boxes + [
            "score_cam",
            "eigen_cam",
            "grad_cam",
        ]

    def _check(self, subject: Subject, task: Task, sample: Sample) -> Sequence[str]:
        mapper = Mapper(subject, task, self._layers, Settings(channels=2, batch_size=2))
        mapper.maps(sample, self._methods_for(task), [self._label])
        assert mapper.layers is not None
        self._layers = list(mapper.layers)
        return self._layers

    def _measure(self, trainer: Any, study: Study, names: ClassNames, outcome: Outcome) -> Page:
        task, methods = study.task, self._methods_for(study.task)
        colours = Colours.of(study.bank.samples)

        def work(image: bytes) -> tuple[list[Mapping[str, Tensor]], list[Row], int]:
            with counter(trainer, "Masked images") as advance:
                mapper = Mapper(study.subject, task, self._layers, self._settings, advance)
                found = coverage(
                    mapper,
                    task,
                    study.sample(image),
                    study.num_classes,
                    methods,
                    self._label,
                    self._threshold,
                )
            # The object that is easiest to read: large, but with surroundings to see.
            shown = sorted(found, key=lambda each: abs(float(each.region.float().mean()) - 0.2))[:1]
            return (
                [each.figures for each in found],
                [cam_row(s, names, colours) for s in shown],
                mapper.passes,
            )

        shares = study.spread(work, self._chosen_images(study, methods), "Mapping")
        self.figures = mean_figures([each for figures, _, _ in shares for each in figures])
        page = Page()
        add_cams(page, self.figures, [row for _, rows, _ in shares for row in rows])
        page.scalars[tag("cost", self.key, "masked_images")] = sum(count for _, _, count in shares)
        return page
