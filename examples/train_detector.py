"""Train an FCOS on a COCO-format folder, with the monitor on.

    python -m examples.train_detector --data path/to/folder

The folder holds train/ and val/, each with annotations.json and images/. The checkpoint lies in the
run's folder; load it with ``Detector.load_from_checkpoint``.
"""

import argparse
import json
from pathlib import Path

import lightning
import timm
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader
from torchvision.models import resnet18
from torchvision.models.detection import FCOS
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops.feature_pyramid_network import LastLevelP6P7
from torchvision.transforms import v2

import conceptwatch as cw

from .coco_folder import CocoFolder, as_lists

WIDTH = 128


class Detector(lightning.LightningModule):
    def __init__(self, classes: int, size: int):
        super().__init__()
        self.save_hyperparameters("classes", "size")
        body = resnet18()
        body.load_state_dict(timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict())
        levels = {"layer2": "0", "layer3": "1", "layer4": "2"}
        backbone = BackboneWithFPN(
            body, levels, [128, 256, 512], WIDTH, LastLevelP6P7(WIDTH, WIDTH)
        )
        # The data set has normalised the images already.
        self.net = FCOS(backbone, classes, size, size * 5 // 3, [0, 0, 0], [1, 1, 1])

    def training_step(self, batch):
        loss = sum(self.net(*batch).values())
        self.log("loss", loss, prog_bar=True, batch_size=len(batch[0]))
        return loss

    def validation_step(self, batch):
        """Your own metrics go here. The monitor needs nothing from this step."""

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, steps, pct_start=0.15)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--size", type=int, default=384, help="the images' shorter side")
    parser.add_argument("--logdir", default="runs")
    options = parser.parse_args(arguments)
    if not all((options.data / part / "annotations.json").is_file() for part in ("train", "val")):
        parser.error(f"{options.data} needs train/annotations.json and val/annotations.json.")

    lightning.seed_everything(0)
    categories = json.loads((options.data / "train" / "annotations.json").read_bytes())[
        "categories"
    ]
    class_names = list(dict.fromkeys(each["name"].strip() for each in categories))
    labels = {name: label for label, name in enumerate(class_names)}
    augment = v2.Compose([v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes()])
    train = CocoFolder(options.data / "train", labels, options.size, augment)
    val = CocoFolder(options.data / "val", labels, options.size)

    monitor = cw.ContextBiasMonitor(class_names=class_names)
    trainer = lightning.Trainer(
        max_epochs=options.epochs,
        callbacks=[monitor],
        logger=TensorBoardLogger(options.logdir, name="detector", default_hp_metric=False),
        gradient_clip_val=5,
        log_every_n_steps=10,
    )
    trainer.fit(
        Detector(len(class_names), options.size),
        DataLoader(train, batch_size=4, shuffle=True, collate_fn=as_lists),
        DataLoader(val, batch_size=4, collate_fn=as_lists),
    )
    print(f"The weights are in {trainer.checkpoint_callback.best_model_path}")
    print(f"See the concepts with: tensorboard --logdir {options.logdir}")


if __name__ == "__main__":
    main()
