"""Masks in run-length encoding, on the host. Their cost follows their outline, not the image."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

#: Height and width.
Size = tuple[int, int]
#: Left, top, right and bottom in whole pixels. The last two are exclusive.
Bounds = tuple[int, int, int, int]
_PIXELS_AT_ONCE = 2**24


@dataclass(frozen=True, eq=False)
class Mask:
    """A set of pixels, as its horizontal runs.

    ``runs`` is runs × 2: where each starts and stops, counted along rows of ``width + 1`` places.
    The spare place keeps the rows apart. Runs are sorted, and neither empty nor touching.
    """

    size: Size
    runs: np.ndarray

    @classmethod
    def from_bounds(cls, bounds: Sequence[int], size: Size) -> Mask:
        left, top, right, bottom = bounds
        return _from_rows(np.arange(max(top, 0), min(bottom, size[0])), left, right, size)

    @classmethod
    def full(cls, size: Size) -> Mask:
        return cls.from_bounds((0, 0, size[1], size[0]), size)

    @classmethod
    def union(cls, masks: Iterable[Mask], size: Size) -> Mask:
        return _covered([mask.runs for mask in masks], 1, size)

    def __or__(self, other: Mask) -> Mask:
        return _covered([self.runs, other.runs], 1, self.size)

    def __and__(self, other: Mask) -> Mask:
        return _covered([self.runs, other.runs], 2, self.size)

    def __sub__(self, other: Mask) -> Mask:
        end = self.size[0] * (self.size[1] + 1)
        gaps = np.concatenate([[0], other.runs.ravel(), [end]]).reshape(-1, 2)
        return _covered([self.runs, gaps], 2, self.size)

    @cached_property
    def area(self) -> int:
        return int((self.runs[:, 1] - self.runs[:, 0]).sum())

    @cached_property
    def bbox(self) -> Bounds:
        """All zero for an empty mask."""
        if not self.area:
            return 0, 0, 0, 0
        rows, starts, stops = self._by_row()
        return int(starts.min()), int(rows[0]), int(stops.max()), int(rows[-1]) + 1

    def shift(self, down: int, right: int, size: Size | None = None) -> Mask:
        """What leaves the image, or the new ``size``, is lost."""
        rows, starts, stops = self._by_row()
        return _from_rows(rows + down, starts + right, stops + right, size or self.size)

    def dilate(self, radius: int) -> Mask:
        """By a square that reaches this far on each side."""
        rows, starts, stops = self._by_row()
        runs = _from_rows(rows, starts - radius, stops + radius, self.size).runs
        stride, reach = self.size[1] + 1, 0
        while reach < radius:
            # Copies that lie this far apart leave no gap, so the reach triples with each step.
            step = min(2 * reach + 1, radius - reach)
            runs = _covered([runs - step * stride, runs, runs + step * stride], 1, self.size).runs
            reach += step
        return Mask(self.size, runs[(runs[:, 0] >= 0) & (runs[:, 0] < self.size[0] * stride)])

    def resize(self, source: Bounds, goal: Bounds, size: Size) -> Mask:
        """The part ``source`` stretched over ``goal``, by nearest-neighbour interpolation."""

        def moved(edges: np.ndarray, axis: int) -> np.ndarray:
            scale = (goal[axis + 2] - goal[axis]) / (source[axis + 2] - source[axis])
            return goal[axis] + np.ceil((edges - source[axis]) * scale - 0.5).astype(int)

        rows, starts, stops = self._by_row()
        first, heights = moved(rows, 1), moved(rows + 1, 1) - moved(rows, 1)
        new_rows = np.arange(heights.sum()) + (first - heights.cumsum() + heights).repeat(heights)
        starts, stops = (moved(edges, 0).repeat(heights) for edges in (starts, stops))
        return _covered([_from_rows(new_rows, starts, stops, size).runs], 1, size)

    def coverage(self, cells: Size) -> np.ndarray:
        """The share of each cell of a coarse grid that the mask covers."""
        (height, width), (rows, starts, stops) = self.size, self._by_row()
        lines = np.linspace(0, width, cells[1] + 1).clip(starts[:, None], stops[:, None])
        bands, firsts = np.unique(rows * cells[0] // height, return_index=True)
        grid = np.zeros(cells)
        if len(rows):
            grid[bands] = np.diff(np.add.reduceat(lines, firsts))
        band_heights = np.bincount(np.arange(height) * cells[0] // height)
        return grid / (band_heights[:, None] * width / cells[1])

    def flip(self, vertical: bool, horizontal: bool) -> Mask:
        (height, width), (rows, starts, stops) = self.size, self._by_row()
        starts, stops = (width - stops, width - starts) if horizontal else (starts, stops)
        runs = _from_rows(height - 1 - rows if vertical else rows, starts, stops, self.size).runs
        return _covered([runs], 1, self.size)

    def spread_pixels(self, most: int) -> np.ndarray:
        """The rows and the columns, 2 × count, of up to ``most`` pixels at even distances."""
        ends = (self.runs[:, 1] - self.runs[:, 0]).cumsum()
        numbers = np.linspace(0, self.area - 1, min(most, self.area)).astype(int)
        runs = ends.searchsorted(numbers, "right")
        return np.stack(np.divmod(self.runs[runs, 1] - ends[runs] + numbers, self.size[1] + 1))

    def contains(self, pixels: np.ndarray) -> np.ndarray:
        """For rows and columns, 2 × count, which may lie outside of the image."""
        rows, columns = pixels
        places = rows * (self.size[1] + 1) + columns.clip(-1, self.size[1])
        is_in_run: np.ndarray = self.runs.ravel().searchsorted(places, "right") % 2 == 1
        return is_in_run

    def to_tensor(self, device: torch.device | str = "cpu") -> Tensor:
        return decode_masks([self], device)[0]

    def _by_row(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows, starts = np.divmod(self.runs[:, 0].astype(int), self.size[1] + 1)
        return rows, starts, starts + (self.runs[:, 1] - self.runs[:, 0])


def _from_rows(
    rows: np.ndarray, starts: np.ndarray | int, stops: np.ndarray | int, size: Size
) -> Mask:
    """Runs are cut to the image."""
    runs = np.empty((len(rows), 2), int)
    runs[:, 0], runs[:, 1] = starts, stops
    runs = runs.clip(0, size[1])
    kept = (rows >= 0) & (rows < size[0]) & (runs[:, 1] > runs[:, 0])
    return Mask(size, (runs + rows[:, None] * (size[1] + 1))[kept].astype(np.int32))


def _covered(parts: Sequence[np.ndarray], times: int, size: Size) -> Mask:
    """The pixels that lie in at least ``times`` of these runs."""
    edges = 2 * np.concatenate([np.zeros((0, 2), np.int32), *parts]).ravel()
    # The lowest bit marks a stop. Stops sort after starts, so runs that touch are joined.
    edges[1::2] += 1
    edges.sort()
    is_stop = edges & 1
    depth = (1 - 2 * is_stop).cumsum()
    found = (edges[depth + is_stop == times] >> 1).reshape(-1, 2)
    return Mask(size, found[found[:, 1] > found[:, 0]].astype(np.int32))


def encode_masks(planes: Tensor) -> list[Mask]:
    """count × height × width. The pixels over 0.5 are inside."""
    count, height, width = planes.shape
    masks, span = [], height * (width + 1)
    for part in planes.split(max(1, _PIXELS_AT_ONCE // span)) if count else ():
        padded = pad(part if part.dtype == torch.bool else part > 0.5, (1, 1))
        changes = padded[..., 1:] != padded[..., :-1]
        runs = changes.flatten().nonzero().cpu().numpy().reshape(-1, 2)
        pieces = np.split(runs, np.searchsorted(runs[:, 0], span * np.arange(1, len(part))))
        masks += [Mask((height, width), (piece % span).astype(np.int32)) for piece in pieces]
    return masks


def encode_values(plane: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The runs of equal values in height × width, as a ``Mask`` has them, and each one's value."""
    height, width = plane.shape
    pixels = (plane.float() if plane.is_floating_point() else plane).cpu().numpy().ravel()
    is_first = np.append(True, pixels[1:] != pixels[:-1])
    is_first[::width] = True
    edges = np.append(np.flatnonzero(is_first), height * width)
    values = pixels[edges[:-1]].astype(np.float32)
    runs = np.stack([edges[:-1], edges[1:]], 1) + edges[:-1, None] // width
    return runs.astype(np.int32), values


def decode_masks(masks: Sequence[Mask], device: torch.device | str) -> Tensor:
    """Masks of one size as count × height × width. It does not wait for the device."""
    height, width = masks[0].size
    span = height * (width + 1)
    runs = np.concatenate([mask.runs.astype(int) + span * n for n, mask in enumerate(masks)])
    starts, stops = torch.from_numpy(runs).to(device, non_blocking=True).T
    steps = torch.zeros(len(masks) * span, dtype=torch.int8, device=device)
    steps.index_fill_(0, starts, 1).index_fill_(0, stops, -1)
    return steps.view(-1, height, width + 1).cumsum(2, dtype=torch.int8)[..., :width] > 0
