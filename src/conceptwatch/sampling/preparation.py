"""How a step changes its images on their way to the network, so that the labels can follow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, pad

from ..errors import SetupError
from ..tasks import Annotation, Batch, Mask
from ..tasks.forms import describe, read_images
from ..tasks.rle import Bounds, Size
from .step import Images

_SCALINGS = ("stretched", "unscaled", "fitted")
_COMPARED_IMAGES, _CELLS = 4, 32
# The share of a prepared image that its original must explain, if it was resized and if not.
_EXPLAINED = {True: 0.9, False: 0.5}


@dataclass(frozen=True)
class Preparation:
    """Where an image lands in the network's input, and with which colours.

    Attributes:
        scaling: stretched over the input, or padded to it, unscaled or fitted.
        is_centred: whether padding lies on all sides, and not only below and to the right.
        flips: vertical and horizontal.
        colours: (channels + 1) × new channels, the nearest affine map.
    """

    scaling: str = "stretched"
    is_centred: bool = False
    flips: tuple[bool, bool] = (False, False)
    colours: Tensor = field(default_factory=torch.Tensor)

    @classmethod
    def between(cls, given: Sequence[Tensor], prepared: Images) -> Preparation:
        """The plainest one that explains the first few ``prepared`` images about as well as any."""
        _require_count(given, prepared)
        pairs = list(zip(given[:_COMPARED_IMAGES], prepared, strict=False))
        is_resized = any(a.shape[1:] != b.shape[1:] for a, b in pairs)
        layouts = product(_SCALINGS, (False, True)) if is_resized else [(_SCALINGS[0], False)]
        flips = [(False, False), (False, True), (True, False), (True, True)]
        options = [cls(*layout, flip) for layout, flip in product(layouts, flips)]
        misfits = [sum(each._fit([pair])[1] for pair in pairs) / len(pairs) for each in options]
        if min(misfits) > 1 - _EXPLAINED[is_resized]:
            if is_resized:
                raise _cannot_follow(given, prepared)
            misfits[0] = 0
        best = next(
            o for o, m in zip(options, misfits, strict=True) if m <= 1.2 * min(misfits) + 1e-6
        )
        return replace(best, colours=best._fit(pairs)[0])

    def images_of(self, given: Batch, prepared: Images | None) -> Batch:
        """``given`` with the network's images. ``move`` gives the labels that go with them."""
        _require_count(given.images, prepared)
        assert prepared is not None
        return read_images(prepared[: len(given)])

    def move(self, annotation: Annotation, size: Size) -> Annotation:
        """The labels of an image that is now of this size."""
        moved = annotation.flipped(*self.flips) if any(self.flips) else annotation
        if size == annotation.size:
            return moved
        whole, bounds = Mask.full(annotation.size), self._bounds(annotation.size, size)
        inside = Mask.from_bounds(bounds, size)
        moved = replace(moved, inside=whole).resized_to(Annotation(inside, inside, size))
        inside = annotation.inside.flip(*self.flips).resize(whole.bbox, bounds, size)
        return replace(moved, inside=inside, has_pixel_mask=annotation.has_pixel_mask)

    def recolour(self, image: Tensor) -> Tensor:
        return (_with_ones(image.flatten(1).T) @ self.colours).T.unflatten(1, image.shape[1:])

    def _bounds(self, old: Size, new: Size) -> Bounds:
        scale = min(new[0] / old[0], new[1] / old[1])
        scale = min(1, scale) if self.scaling == "unscaled" else scale
        height, width = new if self.scaling == "stretched" else (round(scale * n) for n in old)
        top, left = ((new[0] - height) // 2, (new[1] - width) // 2) if self.is_centred else (0, 0)
        return left, top, left + width, top + height

    def _fit(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, float]:
        """The affine map of the colours, and the share of the variance that it leaves."""
        before, after = [], []
        for given, prepared in pairs:
            sizes = [(each.shape[1], each.shape[2]) for each in (given, prepared)]
            left, top, right, bottom = self._bounds(*sizes)
            cells = min(_CELLS, *sizes[0], bottom - top, right - left)
            flipped = given.flip([axis for axis in (1, 2) if self.flips[axis - 1]])
            before.append(_colours(flipped, cells))
            after.append(_colours(prepared[:, top:bottom, left:right], cells))
        inputs, outputs = _with_ones(torch.cat(before)), torch.cat(after)
        colours = torch.linalg.lstsq(inputs, outputs, driver="gelsd").solution
        left_over = (inputs @ colours - outputs).square().mean()
        return colours, float(left_over / outputs.var(0).mean().clamp(min=1e-12))


def _colours(image: Tensor, cells: int) -> Tensor:
    small = adaptive_avg_pool2d(image.float().nan_to_num(0, 0, 0), max(1, cells))
    return small.flatten(1).T.cpu().double()


def _with_ones(colours: Tensor) -> Tensor:
    return pad(colours.double(), (0, 1), value=1)


def _require_count(given: Images, prepared: Images | None) -> None:
    """Further copies, such as flipped ones, may follow the images."""
    if prepared is None or len(prepared) % len(given):
        raise _cannot_follow(given, prepared)


def _cannot_follow(given: Images, prepared: Images | None) -> SetupError:
    return SetupError(
        f"The batch has the images {describe(given)}, but the step gives the network "
        f"{describe(prepared)}. That is no change of colours, flip, resize or padding, and may be "
        "a crop or a sliding window, so the labels cannot follow. Say how to predict whole images "
        "with task=cw.Segmentation(forward=lambda model, images: ...), or the same argument of "
        "cw.Detection."
    )
