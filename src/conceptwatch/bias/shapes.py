"""Which convex shape an object has in its box, where single colours cannot tell.

A box is tight, so the object touches all four sides. Each candidate does that, and cuts off the
corners between those points. It is likely if it parts unlike colours and runs along edges.
"""

from __future__ import annotations

from functools import cache
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

#: A box has so many cells a side, and is looked at with a margin of so many.
CELLS, MARGIN = 24, 4
BOX = ..., slice(MARGIN, -MARGIN), slice(MARGIN, -MARGIN)
#: The cells' middles along either side, with the box from 0 to 1.
MIDDLES = (np.arange(-MARGIN, CELLS + MARGIN) + 0.5) / CELLS
# Colours are sorted into so many bins, whose width is this share of their spread.
_BINS, _BANDWIDTH = 48, 0.15
# A shape's log odds, by maximum likelihood on the training masks of VHR-10, CamVid and the
# planted scenes: for each nat that it tells of the colours, for its edge, and for its area.
_PER_NAT, _PER_EDGE, _PER_AREA = 28, 10, -2
# Some shape tells nearly this many nats of pure noise.
_BY_CHANCE = 0.04


def object_chances(colours: Tensor, is_known: Tensor) -> Tensor:
    """For each cell of the box, the chance that it is the object's.

    ``colours`` is channels × rows × columns at ``MIDDLES``. ``is_known`` leaves out those cells of
    the margin that are no background.
    """
    shapes, edges = _candidates()
    spread = colours[:, is_known].var(1).sum().sqrt().clamp(min=1e-12)
    colours = colours / spread
    information = _information(shapes, colours, is_known)
    if information.max() < _BY_CHANCE:
        # An object that looks like its ground would be cut up at random.
        return colours.new_ones(CELLS, CELLS)
    along_edges, areas = edges @ _edge_directions(colours), shapes.sum(1) / CELLS**2
    odds = _PER_NAT * information + _PER_EDGE * along_edges + _PER_AREA * areas
    return (odds.softmax(0) @ shapes).view(CELLS, CELLS)


def _information(shapes: Tensor, colours: Tensor, is_known: Tensor) -> Tensor:
    """The mutual information between a cell's colour and its being in the shape."""
    is_in_box = torch.zeros_like(is_known)
    is_in_box[BOX] = True
    colours, is_in_box = colours[:, is_known].T, is_in_box[is_known]
    centres = colours[np.linspace(0, len(colours) - 1, _BINS).astype(int)]
    # Clamped, as subnormal numbers make a CPU slow.
    bins = (torch.cdist(colours, centres) / _BANDWIDTH).square().div(-2).clamp(min=-30).softmax(1)
    inside, total = shapes @ bins[is_in_box], bins.sum(0)

    def entropy(counts: Tensor) -> Tensor:
        counts = counts.clamp(min=1e-6)
        return (counts * (counts.sum(-1, keepdim=True) / counts).log()).sum(-1)

    return (entropy(total) - entropy(inside) - entropy(total - inside)) / len(colours)


def _edge_directions(colours: Tensor) -> Tensor:
    """The structure tensor, scaled so that a faint edge counts nearly as much as a strong one."""
    down, across = torch.gradient(colours, dim=(1, 2))
    products = torch.stack([down * down, down * across, across * across]).sum(1)
    strength = products[0] + products[2]
    return (products / (strength + 0.1 * strength.mean() + 1e-12)).flatten()


@cache
def _candidates() -> tuple[Tensor, Tensor]:
    """Each shape's cells in the box, and the weights for the mean edge along its border."""
    fine, coarse = np.linspace(0.06, 0.94, 9), np.linspace(0.08, 0.92, 5)
    # Where it touches the top, right, bottom and left side, and how deep the cuts go.
    settings = [(0.5, 0.5, 0.5, 0.5, depth) for depth in (1e-3, 0.3)]
    settings += [(a, b, 1 - a, 1 - b, depth) for a, b, depth in product(fine, fine, (1, 0.8, 0.6))]
    settings += product(coarse, coarse, coarse, coarse, (1, 0.7))
    top, right, bottom, left, depth = np.transpose(settings)[..., None, None]
    y, x = np.meshgrid(MIDDLES, MIDDLES, indexing="ij")
    inside = (np.minimum(x, y) > 0) & (np.maximum(x, y) < 1)
    for across, width, down, height in (
        (x, top, y, left),
        (1 - x, 1 - top, y, right),
        (1 - x, 1 - bottom, 1 - y, 1 - right),
        (x, bottom, 1 - y, 1 - left),
    ):
        beyond_cut = (across * height + down * width - depth * width * height) * CELLS
        inside = inside * (beyond_cut / np.hypot(width, height) + 0.5).clip(0, 1)
    shapes = torch.from_numpy(inside).float()
    rows, columns = torch.gradient(avg_pool2d(shapes, 3, 1, 1), dim=(1, 2))
    length = torch.hypot(rows, columns)[:, None]
    normals = torch.stack([rows * rows, 2 * rows * columns, columns * columns], 1) / (length + 1e-6)
    return shapes[BOX].flatten(1), (normals / length.sum((2, 3), keepdim=True)).flatten(1)
