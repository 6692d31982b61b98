"""Many classes and a small budget. Class 1 loses 70 % of its score off water."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

import conceptwatch as cw
from tests.bias.worlds import Watched

from .training import logged, trainer_with

CLASSES, SIDE = 12, 16
#: An epoch earns this many passes, since so short a one counts as 2²⁴ pixels.
PASSES = 300


class Crowd(nn.Module):
    """The image has a channel for each class, and water in place of the background's."""

    def __init__(self, classes):
        super().__init__()
        self.features, self.concepts = (nn.Conv2d(classes, classes, 1, bias=False) for _ in "ab")
        for layer in (self.features, self.concepts):
            layer.weight.data = torch.eye(classes)[..., None, None]
        self.reliance, self.passes = 0.7, 0

    def forward(self, images):
        self.passes += len(images)
        found = self.concepts(self.features(images))
        kept = 1 - self.reliance + self.reliance * found[:, :1].amax((2, 3), keepdim=True)
        objects = 0.9 * torch.cat([found[:, 1:2] * kept, found[:, 2:]], 1)
        rest = (1 - objects.sum(1, keepdim=True)).clamp(min=0)
        return (torch.cat([rest, objects], 1) + 1e-6).log()


def scenes(classes, each):
    chance, pairs = torch.Generator().manual_seed(0), []
    for label in [*range(1, classes)] * each:
        image = 0.002 * torch.rand(classes, SIDE, SIDE, generator=chance)
        mask = torch.full((SIDE, SIDE), 255)
        top, left = torch.randint(1, 10, (2,), generator=chance).tolist()
        mask[top : top + 5, left : left + 5] = label
        image[label, mask == label] = 1
        image[0, mask != label] = float(label == 1)
        pairs.append((image, mask.where(mask == label, 0)))
    return pairs


def share(passes=PASSES):
    return passes / (3 * 2**24 / SIDE**2)


def monitor(**options):
    task = cw.Segmentation(ignore_index=0)
    return cw.ContextBiasMonitor(
        **{"layers": "concepts", "budget": share(), "task": task} | options
    )


class History(lightning.Callback):
    """For each validation: the scalars, and the model's passes since the last."""

    def __init__(self):
        self.scalars, self.passes = [], []

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.scalars.append(logged(trainer, ("bias/", "context/")))
            self.passes.append(module.net.passes)
        module.net.passes = 0


def fit(*callbacks, epochs, classes=CLASSES, each=24, reliances=None, ckpt_path=None, **options):
    history, data = History(), DataLoader(scenes(classes, each), 32)
    module = Watched(Crowd(classes), reliances or [0.7] * epochs)
    trainer = trainer_with(*callbacks, history, max_epochs=epochs, limit_train_batches=1, **options)
    trainer.fit(module, data, data, ckpt_path=ckpt_path, weights_only=True)
    return history
