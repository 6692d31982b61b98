"""What the methods share: a batch's pass, and each image's activations and masked passes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..batching import to_host
from ..errors import SetupError, require_counts
from ..isolation import isolated
from ..model import FrozenModel
from ..relevance.layers import parse_layers
from ..tasks import Batch, Prediction
from ..tasks.prediction import are_finite
from .activations import Activations, Frame, unit_range
from .crown import kl_divergences
from .levels import HookedLevels, RecordedLevels


@dataclass(frozen=True)
class CamSettings:
    """The first three are the arguments of ``compute``. ``progress`` is told of masked images."""

    channels: int | None = None
    variance: float = 0.7
    batch_size: int | None = None
    progress: Callable[[int], object] = int

    def __post_init__(self) -> None:
        require_counts(channels=self.channels, batch_size=self.batch_size)
        if not self.variance > 0:
            raise SetupError(f"variance must be more than 0, not {self.variance}.")


class CamBatch:
    """One pass of images of one form. Make and use it inside ``FrozenModel.call``.

    Attributes:
        levels: the layers' maps.
        is_finite: whether an image's scores and maps are.
    """

    def __init__(
        self,
        model: FrozenModel,
        batch: Batch,
        layers: str | Sequence[str],
        frame: Frame,
        settings: CamSettings,
        needs_record: bool = False,
    ) -> None:
        self.model, self.batch, self.layers = model, batch, layers
        self.frame, self.settings = frame, settings
        given = model, batch, parse_layers(layers, model.modules)
        with isolated(model.device):
            hooked = None if needs_record else HookedLevels(*given)
            self.levels = hooked if hooked and hooked.maps else RecordedLevels(*given)
        self.predictions = self.levels.predictions
        largest = torch.stack([level.abs().amax((1, 2, 3)) for level in self.levels.maps.values()])
        finite = zip(are_finite(self.predictions), largest.isfinite().all(0).tolist(), strict=True)
        self.is_finite = list(map(all, finite))

    @cached_property
    def has_probabilities(self) -> bool:
        return self.model.task.has_boxes or self.levels.has_probabilities(
            self.is_finite.index(True)
        )

    @cached_property
    def blank_map(self) -> Tensor:
        return self.predictions[0].scores.new_zeros(()).expand(self.frame.size)


class CamInput:
    """One image of a ``CamBatch``, without the record."""

    def __init__(self, source: CamBatch, place: int) -> None:
        self.model, self.layers, self.settings = source.model, source.layers, source.settings
        self.one, self.prediction = source.batch[place], source.predictions[place]
        self.has_probabilities, self.blank_map = source.has_probabilities, source.blank_map
        levels = [level[place] for level in source.levels.maps.values()]
        self.activations = Activations(levels, source.frame)

    def with_image(self, image: Tensor) -> CamInput:
        one, frame = self.one.with_images(image[None]), self.activations.frame
        return CamInput(CamBatch(self.model, one, self.layers, frame, self.settings), 0)

    @cached_property
    def varying_channels(self) -> list[int]:
        return self.activations.varying()

    @cached_property
    def distinct_channels(self) -> list[int]:
        """The most distinct half of the maps (equation 1), or ``settings.channels`` of them."""
        numbers, cap = self.varying_channels, self.settings.channels
        if not numbers:
            return []
        [divergences] = to_host([kl_divergences(self.activations, numbers)])
        order = divergences.argsort(descending=True, stable=True)
        half = sum(map(len, self.activations.levels)) // 2
        distinct = sorted(numbers[place] for place in order[: max(half, cap or 1)].tolist())
        if cap is None:
            return distinct
        # Spread over the levels. The very most distinct maps are the coarsest level's borders.
        return sorted({distinct[len(distinct) * step // cap] for step in range(cap)})

    def masked_passes(
        self, channels: Sequence[int]
    ) -> Iterator[tuple[Sequence[int], Tensor, list[Prediction]]]:
        """Equation 2, in batches: the maps, and the answers for the image multiplied by each."""
        [image], frame, done = self.one.images, self.activations.frame, 0
        at_once = min(map(self.model.images_at_once, (frame.size, frame.inner_size)))
        for maps in self.activations.maps(channels, self.settings.batch_size or at_once):
            masked = (unit_range(maps)[:, None] * image).to(image.dtype)
            predictions = list(self.model.predict(self.one.with_images(masked)))
            yield channels[done : done + len(maps)], maps, predictions
            done += len(maps)
            self.settings.progress(len(maps))
