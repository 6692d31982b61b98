"""The monitors' peak memory beside a training step's, and whether it grows. It needs Linux.

python -m benchmarks.peak_memory --data path/to/camvid
"""

import argparse
import ctypes
import gc
import logging
import tempfile
import time
from pathlib import Path

import lightning
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.nn.functional import interpolate
from torch.utils.data import DataLoader, Subset

import conceptwatch as cw
from conceptwatch.demo import model, scenes
from examples.camvid import CamVid, Segmenter

from .camvid_models import trained
from .timing import megabytes

CASES = {"192×256": (192, 256, (1, 2, 8)), "512×1024": (512, 1024, (1, 2))}
M_MMAP_THRESHOLD = -3


def start_measuring():
    """Returns a function that gives the peak since now, over the present level, in MB."""
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return lambda: (torch.cuda.max_memory_allocated() - before) / 2**20
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    return lambda: megabytes("VmHWM") - before


class Peaks(lightning.Callback):
    """Of the last training step, and of the monitors' work at the end of the validation."""

    def on_train_batch_start(self, trainer, module, *_):
        module.zero_grad()
        self.peak = start_measuring()

    def on_train_batch_end(self, *_):
        self.training = self.peak()

    def on_validation_batch_end(self, *_):
        self.peak = start_measuring()

    def on_validation_end(self, *_):
        self.monitors = self.peak()


class Unchanging(Segmenter):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0)


def fit(module, loaders, callbacks, epochs=1):
    lightning.Trainer(
        callbacks=callbacks,
        logger=TensorBoardLogger(tempfile.mkdtemp()),
        max_epochs=epochs,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        devices=1,
    ).fit(module, *loaders)


def peaks(data, height, width, batch_sizes):
    frames = [
        (
            interpolate(image[None], (height, width), mode="bilinear")[0],
            interpolate(mask[None, None].byte(), (height, width))[0, 0].long(),
        )
        for image, mask in Subset(CamVid(data / "val"), range(0, 100, 6))
    ]
    measured = Peaks()
    for size in batch_sizes:
        # Further steps of a curve, or further masked images, need no more memory.
        monitors = [
            cw.ContextBiasMonitor(),
            cw.FaithfulnessMonitor(objects=2, steps=2),
            cw.CAMMonitor(channels=4),
        ]
        is_last = size == batch_sizes[-1]
        loaders = (
            DataLoader(frames[: 2 * size], size),
            DataLoader(frames if is_last else frames[:1]),
        )
        fit(Unchanging(trained("UNet", data).train(), 11), loaders, [*monitors * is_last, measured])
        print(f"{height}×{width}, a training step on {size}: {measured.training:.0f} MB")
    print(f"{height}×{width}, all three monitors: {measured.monitors:.0f} MB")


class Levels(lightning.Callback):
    def on_validation_start(self, *_):
        self.started = time.perf_counter()

    def on_validation_end(self, trainer, module):
        if (count := trainer.current_epoch + 1) in (5, 10, 20, 30):
            seconds = time.perf_counter() - self.started
            print(f"after {count} validations: {megabytes('VmRSS'):.0f} MB, {seconds:.1f} s")


def growth():
    lightning.seed_everything(0, verbose=False)
    loaders = DataLoader(scenes.scenes(200, seed=1), 8), DataLoader(scenes.scenes(60, seed=2), 16)
    monitors = [cw.ContextBiasMonitor(), cw.FaithfulnessMonitor(objects=2), cw.CAMMonitor()]
    fit(model.Segmenter(len(scenes.CLASS_NAMES)), loaders, [*monitors, Levels()], epochs=31)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--cases", nargs="+", default=["growth", *CASES])
    options = parser.parse_args()
    logging.disable(logging.INFO)
    if "growth" in options.cases:
        growth()
    # From here on freed tensors go back to the system, so that its figure is what is in use.
    ctypes.CDLL("libc.so.6").mallopt(M_MMAP_THRESHOLD, 2**16)
    for name in filter(CASES.__contains__, options.cases):
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        peaks(options.data, *CASES[name])


if __name__ == "__main__":
    main()
