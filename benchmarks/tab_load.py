"""The bytes an epoch with 80 classes, and how fast the Concepts tab opens on 100 such epochs.

python -m benchmarks.tab_load
"""

import argparse
import logging
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import lightning
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.tensorboard import SummaryWriter

import conceptwatch as cw
from conceptwatch.board.record import Moment
from conceptwatch.board.summaries import Summaries

from .browser import chromium, concepts_tab, tensorboard
from .timing import machine
from .watching import Idle

CLASSES, EPOCHS, SIDE = 80, 100, 32


def colour_world(images: int):
    """Squares of 80 colours on grain, and a network that is built to tell them apart."""
    torch.manual_seed(0)
    colours = torch.cartesian_prod(*[torch.linspace(0, 1, 5)] * 3)[:CLASSES]
    layers = [
        nn.Conv2d(3, CLASSES, 1),
        nn.Conv2d(CLASSES, CLASSES, 1),
        nn.Conv2d(CLASSES, CLASSES, 1),
    ]
    net = nn.Sequential(
        layers[0],
        nn.ReLU(),
        layers[1],
        nn.ReLU(),
        layers[2],
        nn.ReLU(),
        nn.Conv2d(CLASSES, CLASSES, 1),
    )
    for layer in net[2::2]:
        layer.weight.data = torch.eye(CLASSES)[..., None, None] + 1e-3 * torch.rand_like(
            layer.weight
        )
        layer.bias.data.zero_()
    net[0].weight.data, net[0].bias.data = (
        200 * colours[..., None, None],
        300 - 100 * colours.square().sum(1),
    )
    masks = torch.zeros(images, SIDE, SIDE, dtype=torch.long)
    for number, mask in enumerate(masks):
        for place in range(4):
            top, left = 3 + place // 2 * 16, 3 + place % 2 * 16
            mask[top : top + 10, left : left + 10] = 1 + (4 * number + place) % (CLASSES - 1)
    pixels = colours[masks].permute(0, 3, 1, 2) + 0.2 * (torch.rand(images, 3, SIDE, SIDE) - 0.5)
    return net, DataLoader(TensorDataset(pixels, masks), 16)


def stop(trainer, module):
    """The last epoch of a run would draw every class."""
    trainer.should_stop = True


def main() -> None:
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    logging.disable(logging.INFO)
    net, batches = colour_world(240)
    with tempfile.TemporaryDirectory() as scratch:
        real, repeated = Path(scratch, "real"), Path(scratch, "repeated")
        trainer = lightning.Trainer(
            callbacks=[cw.ContextBiasMonitor(), LambdaCallback(on_train_epoch_end=stop)],
            logger=TensorBoardLogger(real),
            max_epochs=EPOCHS,
            limit_train_batches=1,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            devices=1,
        )
        with mock.patch.object(
            Summaries, "write", autospec=True, side_effect=Summaries.write
        ) as write:
            trainer.fit(Idle(net), batches, batches)
        summaries = write.call_args.args[0]
        size = sum(file.stat().st_size for file in real.rglob("events.*"))
        tags = len(summaries.scalars) + len(summaries.texts) + len(summaries.pictures) + 1
        print(machine())
        print(f"one epoch: {size / 1e6:.2f} MB, {tags} tags, {len(summaries.scalars)} scalars")
        # That epoch's summaries stand for each of the hundred.
        with SummaryWriter(repeated) as writer:
            for epoch in range(EPOCHS):
                summaries.write(writer, "context_bias", Moment("fit", epoch, epoch + 1), epoch)
        with tensorboard(repeated) as address, chromium() as browser:
            times, answers = [], []
            browser.on("response", lambda r: "plugin/conceptwatch" in r.url and answers.append(r))
            for _ in range(4):
                browser.goto("about:blank")
                answers.clear()
                started, tab = time.perf_counter(), concepts_tab(browser, address)
                tab.get_by_text(f"epoch {EPOCHS - 1},").wait_for()
                tab.locator("tbody tr").nth(CLASSES - 1).wait_for()
                times.append(time.perf_counter() - started)
            loaded = sum(len(answer.body()) for answer in answers)
    print(f"overview: {statistics.median(times[1:]):.1f} s with TensorBoard's own page,", end=" ")
    print(f"{loaded / 1e3:.0f} kB in {len(answers)} requests of the tab's")


if __name__ == "__main__":
    main()
