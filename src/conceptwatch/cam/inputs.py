"""What the methods share for one image: its prediction, its activations and its masked passes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from ..errors import SetupError, require_counts
from ..model import FrozenModel
from ..relevance.explainer import Explainer, Method
from ..relevance.layers import parse_layers
from ..relevance.outputs import sums_to_one
from ..relevance.recording import records_probabilities
from ..tasks import Batch, Prediction
from .activations import Activations, Frame, capture, find_pyramid, unit_range
from .crown import kl_divergences

# A detector may enlarge its images, and a CPU cannot tell when it is full.
_MOST_ON_A_CPU = 4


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


def default_layer(model: FrozenModel, one: Batch) -> str:
    """The feature pyramid, or else one deep layer."""
    if pyramid := find_pyramid(model.modules, lambda: next(model.predict(one))):
        return pyramid
    return Explainer(model, None, Method.of("gradient"), after_norms=True).watched(one)[-1]


class CamInput:
    """For a batch of one image. Make and use it inside ``FrozenModel.call``."""

    def __init__(
        self,
        model: FrozenModel,
        one: Batch,
        layers: str | Sequence[str],
        frame: Frame,
        settings: CamSettings,
    ) -> None:
        self.model, self.one, self.layers, self.settings = model, one, layers, settings
        answers: list[Prediction] = []
        requests = parse_layers(layers, model.modules)
        levels = capture(model.modules, requests, lambda: answers.extend(model.predict(one)))
        self.prediction, self.activations = answers[0], Activations(levels, frame)
        if not all(tensor.isfinite().all() for tensor in (self.prediction.scores, *levels)):
            raise SetupError(
                "The model's activations are NaN or infinite. Check the image and the weights."
            )

    def with_image(self, image: Tensor) -> CamInput:
        one, frame = self.one.with_images(image[None]), self.activations.frame
        return CamInput(self.model, one, self.layers, frame, self.settings)

    def blank_map(self) -> Tensor:
        return self.activations.levels[0].new_zeros(self.activations.frame.size)

    @cached_property
    def has_probabilities(self) -> bool:
        scores, stated = self.prediction.scores, self.model.task.probabilities
        if stated is not None or self.prediction.holds_probabilities:
            return stated is not False
        return bool(scores.min() >= 0) and (
            sums_to_one(scores) or records_probabilities(self.model, self.one)
        )

    @cached_property
    def distinct_channels(self) -> frozenset[int]:
        """The most distinct half of the maps (equation 1), or ``settings.channels`` of them."""
        numbers, cap = self.activations.varying(), self.settings.channels
        if not numbers:
            return frozenset()
        order = kl_divergences(self.activations, numbers).argsort(descending=True, stable=True)
        half = sum(map(len, self.activations.levels)) // 2
        distinct = sorted(numbers[place] for place in order[: max(half, cap or 1)].tolist())
        if cap is None:
            return frozenset(distinct)
        # Spread over the levels. The very most distinct maps are the coarsest level's borders.
        return frozenset(distinct[len(distinct) * step // cap] for step in range(cap))

    def masked_passes(self, channels: Sequence[int]) -> Iterator[tuple[Tensor, Prediction]]:
        """Equation 2: each map, and the model's answer for the image multiplied by it."""
        [image], at_once = self.one.images, self.model.images_at_once(self.activations.frame.size)
        if image.device.type == "cpu":
            at_once = min(at_once, _MOST_ON_A_CPU)
        for maps in self.activations.maps(channels, self.settings.batch_size or at_once):
            masked = (unit_range(maps)[:, None] * image).to(image.dtype)
            yield from zip(maps, self.model.predict(self.one.with_images(masked)), strict=True)
            self.settings.progress(len(maps))
