"""Which images share a record, and where each one's part of a layer lies.

That is found by comparing the record with a plain pass of one of its images.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from typing import TypeVar

import torch
from torch import Tensor

from ..batching import MOST_IMAGES, BatchSize, recorded_pixels, to_host
from ..errors import SetupError
from ..isolation import without_garbage_collection
from ..model import FrozenModel, are_close, predictions_agree
from ..tasks import Batch, Prediction
from ..tasks.rle import Size
from ..tracing.operations import FullPrecision
from ..tracing.tape import Node, ancestry
from .layers import ImageAxis, Layer
from .recording import Recording, layer_outputs

Key = TypeVar("Key")
Result = TypeVar("Result")

# A smaller batch does not earn the lone pass that checks it.
_FEWEST_IMAGES = 4
# After these, one image may have more entries than another.
_RAGGED = ("index", "index_select", "masked_select", "torchvision::roi", "torchvision::ps_roi")


class Inseparable(SetupError):
    """The images of a batch affect each other, or a layer mixes them up."""


class RecordSizes:
    """How many images of each size to record at once."""

    def __init__(self, device: torch.device, most: int = MOST_IMAGES) -> None:
        self._pixels, self._most = recorded_pixels(device), most
        self._sizes: dict[Size, BatchSize] = {}

    def map(self, work: Callable[[slice], Result], batch: Batch) -> list[Result]:
        """``work`` on parts of one form that cover the batch. If it fails, it changes nothing."""

        def run(first: int, size: BatchSize, part: slice) -> Result:
            try:
                with without_garbage_collection():
                    return work(slice(first + part.start, first + part.stop))
            except Inseparable:
                self._most = size.size = 1
                raise

        results: list[Result] = []
        for _, (first, *others) in groupby(range(len(batch)), batch.form):
            size = batch.annotations[first].size
            images = min(self._pixels // math.prod(size), self._most)
            images = images if images >= _FEWEST_IMAGES else 1
            # Some models take only one image at a time, and fail on more.
            own = self._sizes.setdefault(size, BatchSize(images, also=(SetupError,)))
            results += own.map(partial(run, first, own), 1 + len(others))
        return results


def split_by_image(
    model: FrozenModel,
    batch: Batch,
    recording: Recording[list[Prediction]],
    layers: Mapping[Key, Layer],
    tf32: bool,
) -> Mapping[Key, Layer]:
    """The layers with their image axes."""
    if len(batch) == 1:
        return layers
    last, wanted = len(batch) - 1, {node for layer in layers.values() for node in layer.axes}
    with FullPrecision():  # As in the record, also for a model with an autocast of its own.
        [prediction], alone = layer_outputs(model, batch[last], list(recording.calls), tf32)
    if any(len(calls) != len(alone[module]) for module, calls in recording.calls.items()):
        raise Inseparable
    pairs = [
        (node, lone[key])
        for module, calls in recording.calls.items()
        for call, lone in zip(calls, alone[module], strict=True)
        for key, node in call.items()
        if node.index in wanted
    ]
    if is_ragged(*(node for node, _ in pairs)):
        raise Inseparable
    tolerance = 1e-2 if tf32 and model.device.type == "cuda" else 1e-3
    options = [list(_options(node, lone, len(batch))) for node, lone in pairs]
    checks = [predictions_agree(recording.output[last], prediction, tolerance)]
    for (node, lone), own in zip(pairs, options, strict=True):
        checks += [are_close(_part(node.tensor, axis, len(batch)), lone, tolerance) for axis in own]
    answers = iter(to_host(checks))
    if not next(answers):
        raise Inseparable
    found = {}
    for (node, _), own in zip(pairs, options, strict=True):
        fitting = [axis for axis, fits in zip(own, islice(answers, len(own)), strict=True) if fits]
        if not fitting:
            raise Inseparable
        found[node.index] = fitting[0]
    if any(found[n].axis == axis for layer in layers.values() for n, axis in layer.axes.items()):
        raise Inseparable
    return {
        name: replace(layer, images=len(batch), image_axes={n: found[n] for n in layer.axes})
        for name, layer in layers.items()
    }


def is_ragged(*nodes: Node) -> bool:
    """Whether their size may depend on what an image shows, as a detector's regions do."""
    return any(each.operation.startswith(_RAGGED) for each in ancestry(*nodes))


def _options(node: Node, lone: Tensor, images: int) -> Iterator[ImageAxis]:
    """An image's entries lie together, as windows do, or apart, as two dates in one batch do."""
    shape: Sequence[int] = lone.shape
    for axis, length in enumerate(shape):
        if node.shape == (*shape[:axis], images * length, *shape[axis + 1 :]):
            yield from (ImageAxis(axis, repeats) for repeats in sorted({1, length}) if length)


def _part(values: Tensor, where: ImageAxis, images: int) -> Tensor:
    """That of the last image."""
    split = torch.unflatten(values, where.axis, (where.repeats, images, -1))
    return split.select(where.axis + 1, -1).flatten(where.axis, where.axis + 1)
