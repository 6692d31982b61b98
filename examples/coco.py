"""See the concepts of a pretrained DETR on a COCO-format folder.

    python -m examples.coco --data path/to/coco/val

The folder holds annotations.json and images/. If it also has instances/NAME.png, whose pixel values
are the annotations' "instance" numbers, background means outside the object's mask, not its box.
Categories are matched to the model's by name.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import lightning
import numpy as np
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors
from torchvision.transforms import v2
from transformers import AutoModelForObjectDetection

import conceptwatch as cw

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class CocoFolder(Dataset):
    def __init__(self, folder: Path, label_of_name: dict[str, int], size: int):
        self.folder = folder
        data = json.loads((folder / "annotations.json").read_bytes())
        self.images = data["images"]
        known = {name.casefold(): label for name, label in label_of_name.items()}
        self.labels = {c["id"]: known.get(c["name"].strip().casefold()) for c in data["categories"]}
        if unknown := [c["name"] for c in data["categories"] if self.labels[c["id"]] is None]:
            print(f"Left out, as the model has no such class: {', '.join(unknown)}")
        self.annotations = defaultdict(list)
        for annotation in data["annotations"]:
            # Some exports hold the flag as text.
            is_crowd = int(annotation.get("iscrowd") or 0)
            if self.labels[annotation["category_id"]] is not None and not is_crowd:
                self.annotations[annotation["image_id"]].append(annotation)
        self.transform = v2.Compose(
            [
                v2.ToImage(),
                v2.Resize(size, max_size=size * 5 // 3),
                v2.ToDtype(torch.float32, scale=True),
                v2.Normalize(MEAN, STD),
            ]
        )

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        entry = self.images[index]
        annotations = self.annotations[entry["id"]]
        image = Image.open(self.folder / "images" / entry["file_name"]).convert("RGB")
        boxes = torch.tensor([a["bbox"] for a in annotations], dtype=torch.float32).view(-1, 4)
        target = {
            "boxes": tv_tensors.BoundingBoxes(boxes, format="XYWH", canvas_size=image.size[::-1]),
            "labels": torch.tensor([self.labels[a["category_id"]] for a in annotations]).long(),
        }
        instances = self.folder / "instances" / Path(entry["file_name"]).with_suffix(".png")
        if annotations and instances.exists():
            numbers = np.array(Image.open(instances))
            masks = np.stack([numbers == a["instance"] for a in annotations])
            target["masks"] = tv_tensors.Mask(masks.astype(np.uint8))
        return self.transform(image, target)


def collate(pairs):
    """One image a batch, so that none is padded."""
    [(image, target)] = pairs
    return image[None], [target]


class Detector(lightning.LightningModule):
    def __init__(self, name: str):
        super().__init__()
        self.net = AutoModelForObjectDetection.from_pretrained(name)

    def validation_step(self, batch):
        """Your own metrics go here. The monitor needs nothing from this step."""


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="facebook/detr-resnet-50", help="hub name or folder")
    parser.add_argument("--size", type=int, default=448, help="the images' shorter side")
    parser.add_argument("--logdir", default="runs")
    options = parser.parse_args(arguments)
    if not (options.data / "annotations.json").is_file():
        parser.error(f"{options.data} has no annotations.json. Give the folder of one split.")

    detector = Detector(options.model)
    class_names = detector.net.config.id2label
    labels = {name: label for label, name in class_names.items()}
    data = CocoFolder(options.data, labels, options.size)

    monitor = cw.ContextBiasMonitor(class_names=class_names)
    trainer = lightning.Trainer(
        callbacks=[monitor],
        logger=TensorBoardLogger(options.logdir, name="coco", default_hp_metric=False),
    )
    trainer.validate(detector, DataLoader(data, collate_fn=collate), verbose=False)

    for found in sorted(monitor.classes, key=lambda found: -found.objects)[:15]:
        scores = "  ".join(f"{layer.context:.2f}" for layer in found.layers)
        print(f"{found.name:14} {found.objects:3} objects, context by layer: {scores}")
    print(f"See the concepts with: tensorboard --logdir {options.logdir}")


if __name__ == "__main__":
    main()
