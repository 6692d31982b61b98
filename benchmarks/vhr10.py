"""The three monitors at their defaults, on a UNet and an FCOS that were trained on NWPU VHR-10.

python -m benchmarks.vhr10 --data path/to/vhr10

The folder holds classes.txt, val/ with images, labels and annotations.json, and models/load.py.
"""

import argparse
import json
import logging
import runpy
from pathlib import Path

import torch
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.ops import box_convert
from torchvision.transforms.functional import to_tensor

import conceptwatch as cw
from conceptwatch.board.tables import verdict_rows
from conceptwatch.board.text import console_table
from examples.camvid import CamVid, read_class_names
from examples.coco_folder import as_lists, outline

from .timing import machine
from .watching import validate

MODELS = ["unet", "fcos", "fcos-outlines"]


class Boxes(Dataset):
    def __init__(self, folder: Path, outlines: bool):
        self.folder, self.outlines = folder, outlines
        self.labels = json.loads((folder / "annotations.json").read_bytes())

    def __len__(self):
        return len(self.labels["images"])

    def __getitem__(self, index):
        entry = self.labels["images"][index]
        image = Image.open(self.folder / "images" / entry["file_name"]).convert("RGB")
        own = [each for each in self.labels["annotations"] if each["image_id"] == entry["id"]]
        boxes = torch.tensor([each["bbox"] for each in own]).float().view(-1, 4)
        labels = torch.tensor([each["category_id"] for each in own])
        target = {"boxes": box_convert(boxes, "xywh", "xyxy"), "labels": labels}
        if self.outlines:
            target["masks"] = torch.stack([torch.tensor(outline(each, image.size)) for each in own])
        return to_tensor(image), target


def load(data: Path, name: str):
    """The network and its validation batches."""
    net = runpy.run_path(str(data / "models" / "load.py"))[name.split("-")[0]]()
    if name == "unet":
        return net, DataLoader(CamVid(data / "val"), 8)
    return net, DataLoader(Boxes(data / "val", name == "fcos-outlines"), 8, collate_fn=as_lists)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS[:2])
    parser.add_argument("--logdir", default="runs")
    options = parser.parse_args()
    logging.disable(logging.INFO)
    print(machine())
    for name in options.models:
        monitor = cw.ContextBiasMonitor(read_class_names(options.data))
        monitors = monitor, cw.FaithfulnessMonitor(), cw.CAMMonitor()
        board = TensorBoardLogger(options.logdir, f"vhr10-{name}", default_hp_metric=False)
        logged = validate(*load(options.data, name), *monitors, logger=board)
        print(f"\n{name}\n{console_table(verdict_rows(monitor.verdicts))}")
        for key, value in logged.items():
            if key.startswith(("cost/", "camiou/", "faithfulness/margin")):
                print(f"{key}: {value:.3g}", flush=True)


if __name__ == "__main__":
    main()
