"""How a step changes its images on their way to the network, so that the labels can follow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, pad

from ..errors import SetupError
from ..tasks import Annotation, Mask
from ..tasks.forms import describe
from ..tasks.rle import Bounds, Size

_SCALINGS = ("stretched", "unscaled", "fitted")
_CELLS = 32
# Shares of a prepared image's variance that its original leaves unexplained: so little is no
# reason to look further, and more than that means another picture, if it was resized and if not.
_EXACT, _UNLIKE = 0.002, {True: 0.1, False: 0.5}


@dataclass(frozen=True)
class Preparation:
    """Where an image lands in the network's input, and with which colours.

    Attributes:
        scaling: stretched over the input, or padded to it, unscaled or fitted.
        is_centred: whether padding lies on all sides, and not only below and to the right.
        flips: vertical and horizontal.
        colours: (channels + 1) × new channels, the nearest affine map.
        misfit: the share of the variance that this leaves unexplained.
    """

    scaling: str = "stretched"
    is_centred: bool = False
    flips: tuple[bool, bool] = (False, False)
    colours: Tensor = field(default_factory=torch.Tensor)
    misfit: float = 0.0

    def refitted(self, given: Tensor, prepared: Tensor) -> Preparation | None:
        """This one if it fits the pair, or else the plainest that does. None if none does."""
        if (own := self._fitted(given, prepared)).misfit <= 1.5 * self.misfit + _EXACT:
            return replace(own, misfit=self.misfit)
        is_resized = given.shape[1:] != prepared.shape[1:]
        layouts = product(_SCALINGS, (False, True)) if is_resized else [(_SCALINGS[0], False)]
        flips = [(False, False), (False, True), (True, False), (True, True)]
        others = (Preparation(*layout, flip) for layout, flip in product(layouts, flips))
        options = [own, *(each._fitted(given, prepared) for each in others)]
        least = min(each.misfit for each in options)
        best = next(each for each in options if each.misfit <= 1.2 * least + 1e-6)
        return best if least <= _UNLIKE[is_resized] else None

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

    def _fitted(self, given: Tensor, prepared: Tensor) -> Preparation:
        sizes = [(each.shape[1], each.shape[2]) for each in (given, prepared)]
        left, top, right, bottom = self._bounds(*sizes)
        cells = min(_CELLS, *sizes[0], bottom - top, right - left)
        flipped = given.flip([axis for axis in (1, 2) if self.flips[axis - 1]])
        inputs = _with_ones(_colours(flipped, cells))
        outputs = _colours(prepared[:, top:bottom, left:right], cells)
        colours = torch.linalg.lstsq(inputs, outputs, driver="gelsd").solution
        left_over = (inputs @ colours - outputs).square().mean()
        misfit = float(left_over / outputs.var(0, correction=0).mean().clamp(min=1e-12))
        return replace(self, colours=colours, misfit=misfit)


def follow(
    last: Preparation | None, given: Sequence[Tensor], prepared: Sequence[Tensor]
) -> list[tuple[Tensor, Preparation]]:
    """For each given image: what the network got for it, and how that was made.

    Further copies, such as flipped ones, may follow each image or all of them. Fewer may have been
    prepared than given. ``last`` is how the image before was.
    """
    copies, results = max(1, len(prepared) // len(given)), []
    for stride in {1, copies}:
        found, latest, unlike = [], last or Preparation(), 0
        for original, image in zip(given, prepared[::stride], strict=False):
            fitted = latest.refitted(original, image)
            latest, unlike = fitted or latest, unlike + (fitted is None)
            found.append((image, latest))
        results.append((unlike, sum(each.misfit for _, each in found), found))
    unlike, _, found = min(results, key=lambda result: result[:2])
    is_resized = any(a.shape[1:] != b.shape[1:] for a, (b, _) in zip(given, found, strict=False))
    # A plain image can fit nothing. At the same size, so can one that was filtered.
    if is_resized and 2 * unlike > len(found) and (last is None or len(found) > 1):
        raise SetupError(
            f"The batch has the images {describe(given)}, but the step gives the network "
            f"{describe(prepared)}. That is no change of colours, flip, resize or padding, and may "
            "be a crop or a sliding window, so the labels cannot follow. Say how to predict whole "
            "images with task=cw.Segmentation(forward=lambda model, images: ...), or the same "
            "argument of cw.Detection."
        )
    return found


def _colours(image: Tensor, cells: int) -> Tensor:
    small = adaptive_avg_pool2d(image.float().nan_to_num(0, 0, 0), max(1, cells))
    return small.flatten(1).T.cpu().double()


def _with_ones(colours: Tensor) -> Tensor:
    return pad(colours.double(), (0, 1), value=1)
