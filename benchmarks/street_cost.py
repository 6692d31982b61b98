"""What each monitor adds to an epoch of Cityscapes' size. It is meant for a GPU.

python -m benchmarks.street_cost --data path/to/camvid

CamVid's frames are enlarged to 512×1024, moved and repeated, and kept on the device.
"""

import argparse
import logging
import tempfile
import time
from pathlib import Path

import lightning
import segmentation_models_pytorch as smp
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.nn.functional import interpolate

import conceptwatch as cw
from examples.camvid import CamVid, Segmenter, read_class_names

from .timing import DEVICE, machine

SIZE, BATCH = (512, 1024), 16


class Frames:
    def __init__(self, folder: Path, count: int):
        pairs = [CamVid(folder)[index] for index in range(len(CamVid(folder)))]
        self.images, self.masks = (
            torch.stack(side).to(DEVICE) for side in zip(*pairs, strict=True)
        )
        self.count = count

    def __len__(self):
        return self.count // BATCH

    def __iter__(self):
        for start in range(0, len(self) * BATCH, BATCH):
            chosen = torch.arange(start, start + BATCH) * 7 % len(self.images)
            images = interpolate(self.images[chosen], SIZE)
            masks = interpolate(self.masks[chosen, None].byte(), SIZE)[:, 0].long()
            yield images.roll(start // BATCH, -1), masks.roll(start // BATCH, -1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    options = parser.parse_args()
    logging.disable(logging.INFO)
    lightning.seed_everything(0, verbose=False)
    names = read_class_names(options.data)
    train, val = Frames(options.data / "train", 2975), Frames(options.data / "val", 500)
    net = smp.DeepLabV3Plus("resnet50", encoder_weights=None, classes=len(names))
    module = Segmenter(net.to(memory_format=torch.channels_last), len(names))

    def epoch(*monitors):
        trainer = lightning.Trainer(
            callbacks=list(monitors),
            logger=TensorBoardLogger(tempfile.mkdtemp()),
            max_epochs=1,
            precision="bf16-mixed",
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        started = time.perf_counter()
        trainer.fit(module, train, val)
        print(f"an epoch with {len(monitors)} monitors: {time.perf_counter() - started:.1f} s")
        for name, value in trainer.callback_metrics.items():
            if name.startswith("cost/"):
                print(f"  {name}: {value:.3g}", flush=True)

    print(machine())
    epoch()
    epoch()
    epoch(cw.ContextBiasMonitor(names), cw.FaithfulnessMonitor(), cw.CAMMonitor())


if __name__ == "__main__":
    main()
