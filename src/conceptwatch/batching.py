"""Work in batches: how large they are, and their way to and from the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

Key = TypeVar("Key")
Result = TypeVar("Result")

#: In one call of the model.
MOST_IMAGES = 64
# A CPU gains nothing from larger batches, and cannot tell when it is full.
_CPU_VALUES, _CPU_RECORDED_PIXELS = 2**22, 2**15
# Half of a GPU's free memory is for about 16 tensors like the largest, or for a ResNet's record.
_BYTES_A_VALUE, _BYTES_A_RECORDED_PIXEL = 128, 8192
# Some kernels count in 32 bits.
_MOST_VALUES = 2**30


class BatchSize:
    """``size`` is halved whenever a batch does not fit, and then stays so."""

    def __init__(self, size: int, also: tuple[type[Exception], ...] = ()) -> None:
        """``also`` has further errors that a smaller batch may cure."""
        self.size = size
        self._errors: tuple[type[Exception], ...] = (torch.OutOfMemoryError, *also)

    def map(self, work: Callable[[slice], Result], count: int) -> Iterator[Result]:
        """``work`` on slices that cover ``count`` items. A call that fails must change nothing."""
        start = 0
        while start < count:
            # Evenly, as a small last batch takes a GPU as long as a full one.
            stop = start + math.ceil((count - start) / math.ceil((count - start) / self.size))
            try:
                yield work(slice(start, stop))
                start = stop
            except self._errors:
                if stop - start == 1:
                    raise
                self.size = min(self.size, (stop - start) // 2)


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies on the CPU, of any types and shapes, with one wait for the device."""
    if not tensors:
        return []
    if len({each.device for each in tensors}) > 1:
        return [each.cpu() for each in tensors]
    raw = list(map(_bytes, tensors))
    parts = torch.cat(raw).cpu().split(list(map(len, raw)))
    # Cloned, since pickling a view would take all of its memory along.
    return [parts[n].clone().view(each.dtype).view(each.shape) for n, each in enumerate(tensors)]


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().as_subclass(Tensor).reshape(-1).contiguous()
    # With under two values, a contiguous tensor can still have any stride.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def on_device(values: Any, device: torch.device) -> Tensor:
    """The host's numbers as a tensor there. It does not wait for the device."""
    return torch.as_tensor(values).to(device, non_blocking=True)


def values_at_once(device: torch.device) -> int:
    """How large the largest tensor of a propagation or a replay may be."""
    if device.type != "cuda":
        return _CPU_VALUES
    return min(_free_memory(device) // _BYTES_A_VALUE, _MOST_VALUES)


def recorded_pixels(device: torch.device) -> int:
    """How many pixels the images of one record may have."""
    if device.type != "cuda":
        return _CPU_RECORDED_PIXELS
    return _free_memory(device) // _BYTES_A_RECORDED_PIXEL


def _free_memory(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def joined(parts: Sequence[Mapping[Key, Tensor]]) -> dict[Key, Tensor]:
    """The batches' tensors for each key, one after another."""
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


def values_on_host(tensors: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
    return dict(zip(tensors, to_host([*tensors.values()]), strict=True))
