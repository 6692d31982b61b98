"""Fine-tunes the UNet of NWPU VHR-10 on small crops, with and without ContextDebiasing.

python -m benchmarks.vhr10_debiasing --data path/to/vhr10
"""

import argparse
import logging
import warnings
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader, Dataset
from torchmetrics.classification import MulticlassJaccardIndex

import conceptwatch as cw
from examples.camvid import Segmenter, read_class_names

from .timing import machine
from .vhr10 import CamVid, load

TRAINING_SIDE, VALIDATION_SIDE, BATCH_SIZE = 128, 160, 8


class Crops(Dataset):
    """Around a random pixel of a random one of an image's classes."""

    def __init__(self, folder: Path, side: int, count: int):
        self.images, self.side, self.count = CamVid(folder), side, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        image, mask = self.images[index % len(self.images)]
        chance = torch.Generator().manual_seed(index)

        def one_of(values):
            return values[torch.randint(len(values), (), generator=chance)]

        corner = one_of((mask == one_of(mask.unique()[1:])).nonzero()) - self.side // 2
        corner += torch.randint(-self.side // 4, self.side // 4, (2,), generator=chance)
        top, left = corner.clamp(min=0).minimum(torch.tensor(mask.shape) - self.side).tolist()
        window = ..., slice(top, top + self.side), slice(left, left + self.side)
        return image[window].clone(), mask[window].clone()


class FineTuned(Segmenter):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), fused=True)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-4, steps, pct_start=0.1)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


@torch.no_grad()
def judged(title: str, net, batches, names, **options) -> cw.AuditResult:
    iou = MulticlassJaccardIndex(len(names))
    for images, masks in batches:
        iou.update(net.eval()(images).argmax(1), masks)
    result = cw.audit(net, batches, names, **options)
    doubted = (each for each in result.verdicts if each.status in ("alert", "undecided"))
    verdicts = ", ".join(f"{each.name} {each.status} {each.reliance:.2f}" for each in doubted)
    print(f"| {title} | {iou.compute():.3f} | {len(result.alerts)} | {verdicts} |", flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--folder", type=Path, default=Path("runs/vhr10_debiasing"))
    options = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    names = read_class_names(options.data)
    crops = Crops(options.data / "train", TRAINING_SIDE, options.steps * BATCH_SIZE)
    validation = list(DataLoader(Crops(options.data / "val", VALIDATION_SIDE, 325), 16))
    print(f"{machine()}\n| training | mIoU | alerts | verdicts |\n|" + " --- |" * 4)
    before = judged("none", load(options.data, "unet")[0], validation, names, objects_per_class=8)
    before.save(options.folder / "before.html")
    alerted, every = [each.label for each in before.alerts], range(1, len(names))
    for title, classes in (("ContextDebiasing", alerted), ("paste all", every), ("plain", ())):
        torch.manual_seed(0)
        net = load(options.data, "unet")[0].train().to(memory_format=torch.channels_last)
        callbacks = [cw.ContextBiasMonitor(names, concepts=False), cw.ContextDebiasing(classes)]
        lightning.Trainer(
            callbacks=callbacks if classes else [],
            devices=1,
            max_epochs=1,
            # The alerts are known, and a measurement would take longer than the training.
            check_val_every_n_epoch=2,
            logger=False,
            default_root_dir=options.folder,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(
            FineTuned(net, len(names)),
            DataLoader(crops, BATCH_SIZE, shuffle=True),
            DataLoader(validation, None),
        )
        judged(title, net, validation, names, concepts=False)


if __name__ == "__main__":
    main()
