"""Train a UNet on CamVid and watch its concepts.

    python -m examples.camvid --data path/to/camvid

The folder holds classes.txt, and for train and val: images/*.jpg and labels/*.png of class indices.
CamVid is by Brostow, Fauqueur and Cipolla (2009).
"""

import argparse
from pathlib import Path

import lightning
import numpy as np
import segmentation_models_pytorch as smp
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset
from torchmetrics.classification import MulticlassJaccardIndex
from torchvision.transforms.functional import normalize, to_tensor

import conceptwatch as cw

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class CamVid(Dataset):
    def __init__(self, folder: Path, flip: bool = False):
        self.folder, self.flip = folder, flip
        self.files = sorted((folder / "images").glob("[!.]*.jpg"))
        if not self.files:
            raise SystemExit(f"Found no .jpg files in {folder / 'images'}. Check --data.")

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        file = self.files[index]
        image = normalize(to_tensor(Image.open(file).convert("RGB")), MEAN, STD)
        mask = torch.from_numpy(np.array(Image.open(self.folder / "labels" / f"{file.stem}.png")))
        if self.flip and torch.rand(()) < 0.5:
            image, mask = image.flip(-1), mask.flip(-1)
        return image, mask.long()


class Segmenter(lightning.LightningModule):
    def __init__(self, net: torch.nn.Module, classes: int):
        super().__init__()
        self.net = net
        self.unlabelled = classes
        self.iou = MulticlassJaccardIndex(classes, ignore_index=self.unlabelled)

    def forward(self, images):
        return self.net(images)

    def training_step(self, batch):
        images, masks = batch
        logits = self(images)
        # The Dice term makes the rare classes worth learning in a short run.
        dice = smp.losses.DiceLoss("multiclass", ignore_index=self.unlabelled)
        return cross_entropy(logits, masks, ignore_index=self.unlabelled) + dice(logits, masks)

    def validation_step(self, batch):
        images, masks = batch
        self.iou.update(self(images).argmax(1), masks)
        self.log("mean_iou", self.iou, prog_bar=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, steps, pct_start=0.15)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def read_class_names(data: Path) -> list[str]:
    lines = (data / "classes.txt").read_text(encoding="utf-8-sig").splitlines()
    if not any(map(str.strip, lines)):
        raise SystemExit(f"{data / 'classes.txt'} is empty. It needs one class name a line.")
    return [line.strip() for line in lines if line.strip()]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--logdir", default="runs")
    options = parser.parse_args(arguments)

    lightning.seed_everything(0)
    train, val = CamVid(options.data / "train", flip=True), CamVid(options.data / "val")
    class_names = read_class_names(options.data)
    net = smp.Unet("tu-resnet18", encoder_weights=True, classes=len(class_names))

    monitor = cw.ContextBiasMonitor(class_names=class_names)
    trainer = lightning.Trainer(
        max_epochs=options.epochs,
        callbacks=[monitor],
        logger=TensorBoardLogger(options.logdir, name="camvid", default_hp_metric=False),
        log_every_n_steps=10,
    )
    loaders = DataLoader(train, batch_size=8, shuffle=True), DataLoader(val, batch_size=8)
    trainer.fit(Segmenter(net, len(class_names)), *loaders)

    for found in monitor.classes:
        scores = "  ".join(f"{layer.context:.2f}" for layer in found.layers)
        print(f"{found.name:12} {found.objects:3} objects, context by layer: {scores}")
    for alert in monitor.alerts:
        print(f"ALERT: {alert}")
    print(f"See the concepts with: tensorboard --logdir {options.logdir}")


if __name__ == "__main__":
    main()
