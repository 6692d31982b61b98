"""A model's activation maps, lined up with the image as the user gave it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from ..batching import on_device, to_host, values_at_once
from ..tasks.rle import Size

_DIP = 0.25


@dataclass(frozen=True)
class Frame:
    """The model stretches its maps over ``whole`` pixels, of which the image is a part.

    ``inner_size`` is that of what its first layer gets.
    """

    whole: Size
    corner: tuple[int, int]
    size: Size
    inner_size: Size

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

    @cached_property
    def are_signed(self) -> bool:
        """As a feature pyramid's maps are. Those of a SiLU or GELU only dip below zero."""
        ends = torch.stack([torch.stack(level.aminmax()) for level in self.levels])
        return bool(-ends[:, 0].min() > _DIP * ends[:, 1].max())

    def varying(self) -> list[int]:
        """The maps that are not constant."""
        varies = torch.cat([level.amax((1, 2)) > level.amin((1, 2)) for level in self.levels])
        return varies.cpu().nonzero()[:, 0].tolist()

    def maps(self, numbers: Sequence[int], at_once: int | None = None) -> Iterator[Tensor]:
        """These maps, which must be in rising order, upsampled a few at a time."""
        device, pixels = self.levels[0].device, self.frame.whole[0] * self.frame.whole[1]
        at_once = at_once or max(1, values_at_once(device) // 2 // pixels)
        for start in range(0, len(numbers), at_once):
            parts, first = [], 0
            for level in self.levels:
                own = [
                    n - first
                    for n in numbers[start : start + at_once]
                    if 0 <= n - first < len(level)
                ]
                if own:
                    parts.append(self.frame.upsampled(level[on_device(own, device)]))
                first += len(level)
            yield parts[0] if len(parts) == 1 else torch.cat(parts)

    def weighted_sums(self, weights: Tensor) -> Tensor:
        """count × maps → levels × count × height × width."""
        pairs = zip(weights.split(list(map(len, self.levels)), 1), self.levels, strict=True)
        sums = [self.frame.upsampled(torch.tensordot(own, level, 1)) for own, level in pairs]
        return torch.stack(sums)


def unit_range(maps: Tensor) -> Tensor:
    """Each map scaled from its least to its greatest value. A constant one becomes zero."""
    low, high = maps.amin((-2, -1), keepdim=True), maps.amax((-2, -1), keepdim=True)
    return (maps - low).div_((high - low).clamp(min=torch.finfo(maps.dtype).tiny))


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
    if len(seen) != 2:
        return Frame(size, (0, 0), size, size)
    differs, whole, corner = (seen[0] != seen[1]).flatten(0, -3).any(0), [], []
    for lines, length in zip(to_host([differs.any(1), differs.any(0)]), size, strict=True):
        places = lines.nonzero()[:, 0].tolist() or [0, len(lines) - 1]
        scale = length / (places[-1] + 1 - places[0])
        whole.append(round(len(lines) * scale))
        corner.append(min(round(places[0] * scale), whole[-1] - length))
    inner_size = differs.shape[0], differs.shape[1]
    return Frame((whole[0], whole[1]), (corner[0], corner[1]), size, inner_size)
