"""See the concepts of a pretrained DETR on a COCO-format folder.

    python -m examples.coco --data path/to/coco/val

The folder holds annotations.json and images/. Categories are matched to the model's by name.
"""

import argparse
from pathlib import Path

import lightning
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader
from transformers import AutoModelForObjectDetection

import conceptwatch as cw

from .coco_folder import CocoFolder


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
