"""What the set-ups share: the demo's scenes, and a plain LightningModule."""

from collections.abc import Callable
from dataclasses import dataclass

import lightning
import torch
from torch.utils.data import DataLoader
from torchvision.ops import box_convert, masks_to_boxes

from conceptwatch.demo.scenes import CLASS_NAMES, scenes

SIDE, CLASSES = 64, len(CLASS_NAMES)


@dataclass(frozen=True)
class Setup:
    """``batch`` makes the library's own batch of images in [0, 1] and their masks."""

    module: Callable[[], lightning.LightningModule]
    batch: Callable
    steps: int = 300
    rate: float = 3e-3

    def loader(self, count: int, seed: int, batch_size: int = 16, **options) -> DataLoader:
        def collate(pairs):
            return self.batch(*map(torch.stack, zip(*pairs, strict=True)))

        data = scenes(count, seed, SIDE, look_alike=True)
        return DataLoader(data, batch_size, collate_fn=collate, **options)


class Wrapper(lightning.LightningModule):
    """``loss(model, batch)`` is the library's usual call, in training and in validation."""

    def __init__(self, model, loss):
        super().__init__()
        self.model, self.loss = model, loss

    def training_step(self, batch):
        return self.loss(self.model, batch)

    def validation_step(self, batch):
        self.loss(self.model, batch)


def objects(masks):
    """Each scene's one object: its label, its box (xyxy), and that as normalised cxcywh."""
    corners = masks_to_boxes(masks > 0) + torch.tensor([0, 0, 1, 1])
    return masks.amax((1, 2)), corners, box_convert(corners, "xyxy", "cxcywh") / SIDE


def pair(images, masks):
    return images, masks
