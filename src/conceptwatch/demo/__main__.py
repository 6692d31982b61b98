"""Trains a small UNet twice on generated scenes: to an alert, and then with its cure."""

from __future__ import annotations

import argparse
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import lightning
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader

from ..board.text import console_table
from ..callbacks import ContextBiasMonitor, ContextDebiasing
from .model import Segmenter
from .scenes import BOAT, CLASS_NAMES, scenes


def trained(callbacks: list[lightning.Callback], name: str, logdir: str, epochs: int) -> Segmenter:
    lightning.seed_everything(0, verbose=False)
    module = Segmenter(len(CLASS_NAMES))
    lightning.Trainer(
        max_epochs=epochs,
        callbacks=callbacks,
        logger=TensorBoardLogger(logdir, name=name, default_hp_metric=False),
        devices=1,
        log_every_n_steps=10,
        enable_checkpointing=False,
        enable_model_summary=False,
    ).fit(
        module,
        DataLoader(scenes(800, seed=1), batch_size=8, shuffle=True),
        DataLoader(scenes(240, seed=2), batch_size=16),
    )
    return module.eval()


@torch.no_grad()
def boat_iou(module: Segmenter, is_on_water: bool) -> float:
    """On new scenes, in which nothing is pasted. Rocks that are taken for boats lower it."""
    images, masks = scenes(300, seed=3, is_biased=is_on_water).tensors
    found, boats = module.net(images).argmax(1) == BOAT, masks == BOAT
    return float((found & boats).sum() / (found | boats).sum())


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m conceptwatch.demo", description=__doc__)
    parser.add_argument("--logdir", default="runs", help="where TensorBoard's files go")
    parser.add_argument("--epochs", type=int, default=8)
    options = parser.parse_args(arguments)

    rows = [["training", "verdict on boat", "IoU on water", "IoU on land"]]
    for name, cure in (("plain", []), ("debiased", [ContextDebiasing()])):
        print(f"\nTraining {'with' if cure else 'without'} ContextDebiasing.\n")
        monitor = ContextBiasMonitor(class_names=CLASS_NAMES)
        module = trained([monitor, *cure], name, options.logdir, options.epochs)
        [verdict] = (each for each in monitor.verdicts if each.label == BOAT)
        ious = (f"{boat_iou(module, is_on_water):.2f}" for is_on_water in (True, False))
        rows.append([name, verdict.status, *ious])
    print(f"\n{console_table(rows)}\n")
    command = [str(Path(sys.executable).with_name("tensorboard")), "--logdir", options.logdir]
    print(f"To see the evidence, run this and open the Concepts tab:\n  {shlex.join(command)}")


if __name__ == "__main__":
    main()
