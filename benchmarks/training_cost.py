"""What the monitors add to the CamVid example, and to larger data sets of its kind.

python -m benchmarks.training_cost --data path/to/camvid
"""

import argparse
import logging
import statistics
import tempfile
import time
from pathlib import Path

import lightning
import segmentation_models_pytorch as smp
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader

import conceptwatch as cw
from examples.camvid import CamVid, Segmenter, read_class_names

from .camvid_models import trained
from .timing import machine, medians
from .watching import Idle

MONITORS = ("context_bias", "faithfulness", "cam")
STRIPS = 8


class Clock(lightning.Callback):
    """For each epoch, its whole time and what the monitors logged under ``cost/``."""

    def __init__(self):
        self.epochs = []

    def on_train_epoch_start(self, trainer, module):
        self.started = time.perf_counter()

    def on_train_epoch_end(self, trainer, module):
        costs = {k[5:]: float(v) for k, v in trainer.callback_metrics.items() if k[:5] == "cost/"}
        self.epochs.append(costs | {"epoch": time.perf_counter() - self.started})
        print("  " + ", ".join(f"{k} {v:.0f}" for k, v in self.epochs[-1].items()), flush=True)


class Strips(torch.nn.Module):
    """Makes 80 classes of the first ten: one for each vertical strip of the image."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, images):
        logits = self.net(images)[:, :10]
        elsewhere = strip_of(images) != torch.arange(STRIPS)[:, None, None]
        return (logits[:, :, None] - 30.0 * elsewhere).flatten(1, 2)


def strip_of(pixels):
    return torch.arange(pixels.shape[-1]) * STRIPS // pixels.shape[-1]


def plain_epoch(net, training_images, val):
    """The seconds that the example's epoch would take, from a few of its steps."""
    batch = next(iter(DataLoader(val, 8)))
    module = Segmenter(net, int(batch[1].max()))
    optimizer = torch.optim.AdamW(module.parameters(), 0)

    def train():
        module.train().training_step(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    times = medians({"train": train, "val": torch.no_grad()(lambda: net.eval()(batch[0]))}, 3)
    return (times["train"] * training_images + times["val"] * len(val)) / 8


def fit(module, names, train, val, epochs, logdir):
    clock = Clock()
    lightning.Trainer(
        callbacks=[cw.ContextBiasMonitor(names), cw.FaithfulnessMonitor(), cw.CAMMonitor(), clock],
        logger=TensorBoardLogger(logdir, "training_cost", default_hp_metric=False),
        max_epochs=epochs,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        devices=1,
    ).fit(module, DataLoader(train, 8, shuffle=True), DataLoader(val, 8))
    return clock.epochs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--cases", nargs="+", default=["example", "trained", "10x", "80 classes"])
    parser.add_argument("--logdir", default=tempfile.mkdtemp())
    options = parser.parse_args()
    logging.disable(logging.INFO)
    names = read_class_names(options.data)
    train, val = CamVid(options.data / "train", flip=True), CamVid(options.data / "val")

    def case(name):
        if name == "example":
            net = smp.Unet("tu-resnet18", encoder_weights=True, classes=len(names))
            return Segmenter(net, len(names)), names, train, val
        net = trained("UNet", options.data)
        if name == "80 classes":
            split = [(x, torch.where(y < 10, y * STRIPS + strip_of(y), 80)) for x, y in val]
            return Idle(Strips(net)), None, train, split
        moves = range(10 if name == "10x" else 1)
        moved = [(x.roll(move, -1), y.roll(move, -1)) for x, y in val for move in moves]
        return Idle(net), names, train, moved

    print(machine())
    lines = []
    for name in options.cases:
        print(name)
        lightning.seed_everything(0, verbose=False)
        module, *data = case(name)
        epochs = fit(module, *data, options.epochs, options.logdir)
        context, added = (
            [sum(each[f"{key}/seconds"] for key in keys) for each in epochs]
            for keys in (MONITORS[:1], MONITORS)
        )
        plain = statistics.fmean(each["epoch"] for each in epochs) - statistics.fmean(added)
        if name != "example":
            plain = plain_epoch(module.net, len(train), data[-1])
        for title, spent in (("ContextBiasMonitor", context), ("all three", added)):
            mean = statistics.fmean(spent)
            lines.append(
                f"{name}, {title}: {mean:.1f} s on an epoch of {plain:.0f} s, +{mean / plain:.0%} "
                f"(single epochs {min(spent) / plain:.0%} to {max(spent) / plain:.0%})"
            )
    print("\n".join(lines))


if __name__ == "__main__":
    main()
