"""ContextBiasMonitor's time and memory on sets of real size, with trivial models. It needs Linux.

python -m benchmarks.scale [--cases cityscapes ...] [--times 1 10]
"""

import argparse
import logging
import os
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from multiprocessing import get_context

import lightning
import torch
from torch import nn

import conceptwatch as cw

from .timing import DEVICE, machine, megabytes
from .watching import validate

BATCH = 4


@dataclass(frozen=True)
class Shape:
    """Images are grids of ``cell`` pixels. In each, ``objects`` cells show ``mix`` classes."""

    classes: int
    size: tuple[int, int]
    images: int
    cell: int
    objects: int
    mix: int
    has_boxes: bool
    everywhere: int = 0

    @property
    def grid(self):
        return self.size[0] // self.cell, self.size[1] // self.cell


SHAPES = {
    "cityscapes": Shape(19, (1024, 2048), 500, 128, 96, 11, False, everywhere=5),
    "ade20k": Shape(150, (512, 512), 1000, 64, 30, 10, False),
    "coco": Shape(80, (800, 1066), 500, 100, 7, 4, True),
    "1200 classes": Shape(1200, (128, 128), 5000, 16, 12, 6, True),
    "crowd": Shape(3, (1024, 1024), 18, 32, 500, 2, True),
}


def colours(classes):
    """Class 0 is the ground."""
    return torch.cartesian_prod(*[torch.arange(11)] * 3)[:classes] * 24


def cell_boxes(shape):
    corners = torch.cartesian_prod(*map(torch.arange, shape.grid)).flip(1).repeat(1, 2)
    return (shape.cell * (corners + torch.tensor([0, 0, 1, 1]))).float()


class Scenes:
    """Batches of 8-bit images as floats, made on the device so that making them takes no time."""

    def __init__(self, shape, images):
        self.shape, self.images = shape, images

    def __len__(self):
        return -(-self.images // BATCH)

    def __iter__(self):
        torch.manual_seed(0)
        palette, boxes = colours(self.shape.classes).to(DEVICE), cell_boxes(self.shape)
        for start in range(0, self.images, BATCH):
            count = min(BATCH, self.images - start)
            cells = torch.stack([self.cells() for _ in range(count)])
            masks = cells.to(DEVICE).view(count, *self.shape.grid)
            masks = masks.repeat_interleave(self.shape.cell, 1).repeat_interleave(
                self.shape.cell, 2
            )
            masks = nn.functional.pad(masks, (0, self.shape.size[1] - masks.shape[2]))
            pixels = palette.byte()[masks].movedim(-1, 1)
            images = (pixels + torch.randint_like(pixels, 6)).contiguous() / 255
            targets = [{"boxes": boxes[own > 0], "labels": own[own > 0]} for own in cells]
            yield images, targets if self.shape.has_boxes else masks

    def cells(self):
        shape = self.shape
        others = 1 + shape.everywhere + torch.randperm(shape.classes - 1 - shape.everywhere)
        present = torch.cat([1 + torch.arange(shape.everywhere), others])[: shape.mix]
        cells = torch.zeros(shape.grid[0] * shape.grid[1], dtype=torch.long)
        places = torch.randperm(len(cells))[: shape.objects]
        cells[places] = present[torch.arange(shape.objects) % len(present)]
        return cells


class NearestColour(nn.Module):
    """It finds every object by its colour alone, so every class should come out clean."""

    def __init__(self, shape):
        super().__init__()
        stride = shape.cell if shape.has_boxes else 1
        self.pool, self.has_boxes = nn.AvgPool2d(stride), shape.has_boxes
        self.features, self.classify = (
            nn.Conv2d(3, 3, 1, bias=False),
            nn.Conv2d(3, shape.classes, 1),
        )
        centres = (colours(shape.classes) + 2.5) / 255
        nn.init.dirac_(self.features.weight)
        self.classify.weight.data = 2000 * centres[..., None, None]
        self.classify.bias.data = -1000 * centres.square().sum(1)
        self.register_buffer("boxes", cell_boxes(shape))

    def forward(self, images):
        logits = self.classify(self.features(self.pool(images)))
        if not self.has_boxes:
            return logits
        scores, labels = logits.softmax(1).flatten(2).max(1)
        return [
            {"boxes": self.boxes, "scores": own, "labels": classes}
            for own, classes in zip(scores, labels, strict=True)
        ]


class Spill(lightning.Callback):
    """The size of the sample's file, which has no name."""

    gigabytes = 0.0

    def on_validation_batch_end(self, *_):
        for name in os.listdir("/proc/self/fd"):
            with suppress(OSError):
                if "etilqs" in os.readlink(path := f"/proc/self/fd/{name}"):
                    self.gigabytes = os.stat(path).st_size / 1e9


def run(name: str, times: int, concepts: bool) -> str:
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    shape, spill = SHAPES[name], Spill()
    model, scenes = NearestColour(shape).to(DEVICE), Scenes(shape, times * shape.images)
    with torch.no_grad():
        model(next(iter(scenes))[0])
    before, monitor = megabytes("VmRSS"), cw.ContextBiasMonitor(concepts=concepts)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        logged = validate(model, scenes, monitor, spill, default_root_dir=folder)
    verdicts = [verdict for verdict in monitor.verdicts if verdict.label]
    cells = [
        name,
        scenes.images,
        f"{sum(verdict.has_figures for verdict in verdicts)} of {len(verdicts)}",
        sum(verdict.status == "clean" for verdict in verdicts),
        int(logged["cost/context_bias/swaps"]),
        f"{logged['cost/context_bias/seconds']:.0f} s",
        f"{(megabytes('VmHWM') - before) * 2**20 / 1e9:.1f} GB",
        f"{spill.gigabytes:.1f} GB",
        f"{torch.cuda.max_memory_allocated() / 1e9:.1f} GB" if DEVICE == "cuda" else "",
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--times", type=int, nargs="+", default=[1, 10], help="as many images")
    parser.add_argument("--no-concepts", action="store_true")
    parser.add_argument("--workers", type=int, default=1, help="cases that run side by side")
    options = parser.parse_args()
    print(f"{machine()}\n| shape | images | tested | clean | swaps | time | memory | disk | GPU |")
    # A process for each case, so that each has a peak of its own.
    context = get_context("spawn")
    with ProcessPoolExecutor(options.workers, context, max_tasks_per_child=1) as pool:
        cases = [(name, times) for name in options.cases for times in options.times]
        for row in [pool.submit(run, *case, not options.no_concepts) for case in cases]:
            print(row.result(), flush=True)


if __name__ == "__main__":
    main()
