"""A model's activation maps, lined up with the image as the user gave it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from ..errors import SetupError
from ..relevance.layers import Request
from ..tracing.tape import tensors_by_key

# Upsampled maps are made this many values at a time.
_VALUES_AT_ONCE = 2**21
_NARROWEST_PYRAMID = 16


@dataclass(frozen=True)
class Frame:
    """The model stretches its maps over ``whole`` pixels, of which the image is a part."""

    whole: tuple[int, int]
    corner: tuple[int, int]
    size: tuple[int, int]

    def upsampled(self, maps: Tensor) -> Tensor:
        """count × rows × columns → count × height × width, bilinearly."""
        (top, left), (height, width) = self.corner, self.size
        large = interpolate(maps[:, None], self.whole, mode="bilinear")[:, 0]
        return large[:, top : top + height, left : left + width]


@dataclass(frozen=True)
class Activations:
    """``levels`` are channels × rows × columns. The maps are numbered through all levels."""

    levels: Sequence[Tensor]
    frame: Frame

    def varying(self) -> list[int]:
        """The maps that are not constant."""
        varies = torch.cat([level.amax((1, 2)) > level.amin((1, 2)) for level in self.levels])
        return varies.nonzero()[:, 0].tolist()

    def maps(self, numbers: Sequence[int], at_once: int | None = None) -> Iterator[Tensor]:
        """These maps, in rising order, upsampled a few at a time."""
        at_once = at_once or max(1, _VALUES_AT_ONCE // (self.frame.whole[0] * self.frame.whole[1]))
        first = 0
        for level in self.levels:
            own = [number - first for number in sorted(numbers) if 0 <= number - first < len(level)]
            for start in range(0, len(own), at_once):
                yield self.frame.upsampled(level[own[start : start + at_once]])
            first += len(level)


def unit_range(maps: Tensor) -> Tensor:
    """Each map scaled from its least to its greatest value. A constant one becomes zero."""
    low, high = maps.amin((-2, -1), keepdim=True), maps.amax((-2, -1), keepdim=True)
    return (maps - low).div_((high - low).clamp(min=torch.finfo(maps.dtype).tiny))


def _maps_in(output: Any) -> dict[str, Tensor]:
    found = tensors_by_key(output).items()
    return {key: t for key, t in found if t.ndim == 4 and len(t) == 1 and t.is_floating_point()}


def capture(
    modules: dict[str, nn.Module], requests: Sequence[Request], run: Callable[[], object]
) -> list[Tensor]:
    """The requested layers' maps during ``run()``."""
    calls: dict[str, list[dict[str, Tensor]]] = {m: [] for r in requests for m in r.modules}

    def keep(name: str, module: nn.Module, args: Any, output: Any) -> None:
        calls[name].append({key: maps[0].clone() for key, maps in _maps_in(output).items()})

    with ExitStack() as hooks:
        for name in calls:
            hooks.enter_context(modules[name].register_forward_hook(partial(keep, name)))
        run()
    levels = []
    for request in requests:
        own = request.outputs(calls)
        if not own:
            raise SetupError(
                f"The layer {request.text!r} gives no maps of the image (1 × channels × height × "
                "width). Choose a convolutional layer or a feature pyramid, or leave layers= out."
            )
        levels += own
    return levels


def find_pyramid(modules: dict[str, nn.Module], run: Callable[[], object]) -> str | None:
    """The last module that returns maps of several sizes with the same channels."""
    found: list[str | None] = [None]

    def look(name: str, module: nn.Module, args: Any, output: Any) -> None:
        shapes = {maps.shape[1:] for maps in _maps_in(output).values()}
        channels = {shape[0] for shape in shapes}
        if len(shapes) > 1 and len(channels) == 1 and min(channels) >= _NARROWEST_PYRAMID:
            found.append(name)

    with ExitStack() as hooks:
        for name in filter(None, modules):
            hooks.enter_context(modules[name].register_forward_hook(partial(look, name)))
        run()
    return found[-1]


class _Reached(BaseException):
    """Ends a pass early. It is no ``Exception``, so that no model's handler catches it."""


def find_frame(model: nn.Module, image: Tensor, run: Callable[[Tensor], object]) -> Frame:
    """Padding is where the first convolution sees the same for a white and a black image."""
    seen: list[Tensor] = []

    def stop(module: nn.Module, args: Any) -> None:
        seen.append(args[0].clone())
        raise _Reached

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.Conv2d):
                hooks.enter_context(module.register_forward_pre_hook(stop))
        for shade in (0, 1):
            with suppress(_Reached):
                run(torch.full_like(image, shade))
    size = image.shape[-2], image.shape[-1]
    if len(seen) != 2 or not (differs := (seen[0] != seen[1]).flatten(0, -3).any(0)).any():
        return Frame(size, (0, 0), size)
    whole, corner = [], []
    for axis, length in enumerate(size):
        places = differs.any(1 - axis).nonzero()[:, 0].tolist()
        scale = length / (places[-1] + 1 - places[0])
        whole.append(round(differs.shape[axis] * scale))
        corner.append(min(round(places[0] * scale), whole[-1] - length))
    return Frame((whole[0], whole[1]), (corner[0], corner[1]), size)
