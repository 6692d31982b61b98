"""Generated scenes in which boats always stand on water, and cars and balls stand anywhere."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch.utils.data import TensorDataset

CLASS_NAMES = ("background", "boat", "car", "ball")
ROCK, BOAT, CAR, BALL = 0, 1, 2, 3
GROUNDS = ("water", "grass", "road", "sand")
_GROUND_COLOURS = {
    "water": (0.15, 0.35, 0.7),
    "grass": (0.25, 0.55, 0.2),
    "road": (0.4, 0.4, 0.42),
    "sand": (0.78, 0.68, 0.45),
}
# Rocks lie on land, count as background and are nearly as pale as boats. So the water is a cue.
_COLOURS = {
    ROCK: (0.72, 0.66, 0.62),
    BOAT: (0.85, 0.8, 0.8),
    CAR: (0.8, 0.15, 0.15),
    BALL: (0.8, 0.3, 0.9),
}
_BOAT_LIKE = [(0, 0.42), (0.3, 0.38), (0.4, 0.27), (0.6, 0.27),
              (0.7, 0.38), (1, 0.42), (0.87, 0.73), (0.13, 0.73)]  # fmt: skip
OUTLINES = {
    ROCK: [(0.05, 0.75), (0.1, 0.5), (0.3, 0.3), (0.55, 0.25), (0.8, 0.38), (0.95, 0.75)],
    BOAT: [(0, 0.4), (0.35, 0.4), (0.35, 0.25), (0.65, 0.25),
           (0.65, 0.4), (1, 0.4), (0.85, 0.75), (0.15, 0.75)],
    CAR: [(0, 0.45), (0.2, 0.45), (0.3, 0.25), (0.7, 0.25),
          (0.8, 0.45), (1, 0.45), (1, 0.75), (0, 0.75)],
    BALL: [(0.5 + 0.3 * np.cos(a), 0.5 + 0.3 * np.sin(a)) for a in np.arange(16) * np.pi / 8],
}  # fmt: skip


def ground(kind: str, size: int, random: np.random.Generator) -> np.ndarray:
    """size × size × 3 in [0, 1]."""
    rows, columns = np.mgrid[:size, :size]
    phase = random.uniform(0, 2 * np.pi)
    pattern = {
        "water": 0.1 * np.sin(rows * 0.9 + np.sin(columns * 0.35 + phase)),
        "grass": 0.06 * np.sin(columns * 1.7 + phase) + random.normal(0, 0.03, (size, size)),
        "road": random.normal(0, 0.02, (size, size)),
        "sand": random.normal(0, 0.06, (size, size)),
    }[kind]
    return np.array(_GROUND_COLOURS[kind]) + random.normal(0, 0.03, 3) + pattern[..., None]


def silhouette(
    outline: Sequence[Any], size: int, width: float, random: np.random.Generator
) -> np.ndarray:
    """A size × size mask of this shape, about ``width`` pixels wide, at a random place."""
    points = (np.array(outline) + random.normal(0, 0.02, (len(outline), 2))) * width
    canvas = Image.new("1", (size, size))
    corner = random.uniform(1, size - width - 1, 2)
    ImageDraw.Draw(canvas).polygon([tuple(point) for point in points + corner], fill=1)
    return np.array(canvas)


def scenes(
    count: int, seed: int, size: int = 64, *, look_alike: bool = False, is_biased: bool = True
) -> TensorDataset:
    """Images (3 × size × size) with one object each, and their masks of class indices.

    Rocks are round and darker than boats, unless they ``look_alike``. Without the bias, boats are
    found on land alone.
    """
    random = np.random.default_rng(seed)
    images, masks = [], []
    for _ in range(count):
        label = int(random.integers(1, len(CLASS_NAMES)))
        kind = random.choice(GROUNDS)
        if label == BOAT:
            kind = "water" if is_biased else random.choice(GROUNDS[1:])
        image = ground(kind, size, random)
        for thing in [label] if kind == "water" else [ROCK, label]:
            is_disguised = thing == ROCK and look_alike
            outline = _BOAT_LIKE if is_disguised else OUTLINES[thing]
            region = silhouette(outline, size, random.uniform(0.3, 0.45) * size, random)
            image[region] = random.normal(_COLOURS[BOAT if is_disguised else thing], 0.08)
        images.append(image.clip(0, 1))
        masks.append(region * label)
    pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).float().contiguous()
    return TensorDataset(pixels, torch.from_numpy(np.stack(masks)))
