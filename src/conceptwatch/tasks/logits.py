"""Finds the class scores in a segmenter's output."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..errors import SetupError
from .forms import describe
from .libraries import ask_libraries
from .rle import Size


class SeveralHeads(SetupError):
    """They have one shape, and only a record tells which is the main one."""


def score_maps(output: Any, count: int) -> list[Tensor]:
    """images × classes × height × width. Deep supervision can give several of the largest size."""
    if (known := ask_libraries(lambda library: library.class_scores(output))) is not None:
        return [known]
    if isinstance(output, Mapping):
        named = [output[key] for key in ("out", "logits") if key in output]
        candidates = named or list(output.values())
    else:
        candidates = list(output) if isinstance(output, list | tuple) else [output]
    nested = (each if isinstance(each, list | tuple) else [each] for each in candidates)
    tensors = [item for own in nested for item in own if isinstance(item, Tensor)]
    maps = [item if item.ndim == 4 else item[:, None] for item in tensors if item.ndim in (3, 4)]
    if not maps and any(item.ndim == 2 for item in tensors):
        raise SetupError(
            f"The model's output {describe(output)} has no map, like a classifier's. Classifiers "
            "are not supported, only segmentation and detection models."
        )
    if flat := [each for each in maps if each.shape[2:] != (1, 1)]:
        maps = flat
    is_one_kind = len({each.shape[:2] for each in maps}) == 1 and len(maps[0]) == count
    if not is_one_kind or not all(each.is_floating_point() for each in maps):
        raise SetupError(cannot_tell(output))
    largest = max(each.shape[2:].numel() for each in maps)
    return list({id(each): each for each in maps if each.shape[2:].numel() == largest}.values())


def cannot_tell(output: Any) -> str:
    return (
        f"Cannot tell the class scores in the model's output {describe(output)}. Pick the logits "
        "(N, classes, H, W) with task=cw.Segmentation(output=...)."
    )


def check_stride(logits: Tensor, size: Size) -> None:
    """Smaller logits are stretched over the image, which is right only if they cover all of it."""
    (rows, columns), (height, width) = logits.shape[2:], size
    strides = range(2, max(size) + 1)
    if not any(abs(rows - height / s) < 1 and abs(columns - width / s) < 1 for s in strides):
        raise SetupError(
            f"The model's output is {rows}×{columns} for an image of {height}×{width}, which is no "
            "whole stride, so it may be cropped or padded. Bring it to the image's size in "
            "task=cw.Segmentation(output=...)."
        )
