"""The NEON tiles (Weinstein et al., 2018) in three parts, and the detectors trained on one."""

import csv
from pathlib import Path

import torch
from torchmetrics.detection import MeanAveragePrecision
from torchvision import tv_tensors
from torchvision.io import decode_image
from torchvision.transforms import v2

from examples.crown_detectors import build

from .camvid_models import WEIGHTS

# Of every eight tiles in the order of their names, so that each part has both sites. Readings of
# the paper are chosen on some training tiles too, as two of the others lack most of their labels.
PARTS = {"train": (2, 4, 5, 7), "choose": (1, 7), "report": (0, 3, 6)}
# The detectors scale a tile of 400 pixels to this, which halves the time of a map.
SIDE = 288
STEPS, BATCH = 450, 4


def tiles(data: Path, part: str):
    """Images in [0, 1], and a target for each. ``data`` has images/ and boxes.csv."""
    boxes = {}
    with (data / "boxes.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            corners = [float(row[key]) for key in ("xmin", "ymin", "xmax", "ymax")]
            boxes.setdefault(row["image_path"], []).append(corners)
    names = [name for place, name in enumerate(sorted(boxes)) if place % 8 in PARTS[part]]
    images = torch.stack([decode_image(data / "images" / name, "RGB") for name in names]) / 255
    return images, [{"boxes": torch.tensor(boxes[name])} for name in names]


def _train(detector, images, targets) -> None:
    # No vertical flips or turns: a crown's shadow always lies to one side.
    augment = v2.Compose(
        [
            v2.RandomHorizontalFlip(),
            v2.RandomZoomOut(0.5, (1, 1.3)),
            v2.RandomResizedCrop(SIDE, (0.45, 1), (0.85, 1.18)),
            v2.ColorJitter(0.3, 0.3, 0.3),
            v2.SanitizeBoundingBoxes(min_size=5),
        ]
    )
    # A two-stage detector keeps the class 0 for the background.
    label = int(hasattr(detector, "roi_heads"))
    optimizer = torch.optim.AdamW(p for p in detector.parameters() if p.requires_grad)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.5e-3, STEPS, pct_start=0.1)
    for _ in range(STEPS):
        batch = []
        for place in torch.randperm(len(images))[:BATCH]:
            corners, size = targets[place]["boxes"], images.shape[2:]
            boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=size)
            target = {"boxes": boxes, "labels": torch.full((len(boxes),), label)}
            batch.append(augment(images[place], target))
        optimizer.zero_grad()
        sum(detector(*map(list, zip(*batch, strict=True))).values()).backward()
        torch.nn.utils.clip_grad_norm_(detector.parameters(), 5)
        optimizer.step()
        schedule.step()


def trained(name: str, data: Path, width: int = 64):
    """The weights are kept for the next run."""
    torch.manual_seed(0)
    detector, file = build(name, width, SIDE), WEIGHTS / f"neon-{name}-{width}.pt"
    if not file.exists():
        _train(detector.train(), *tiles(data, "train"))
        WEIGHTS.mkdir(parents=True, exist_ok=True)
        torch.save(detector.state_dict(), file)
    detector.load_state_dict(torch.load(file))
    return detector.eval()


@torch.no_grad()
def ap50(detector, images, targets) -> float:
    def one_class(own):
        return own | {"labels": torch.zeros(len(own["boxes"]), dtype=torch.long)}

    metric = MeanAveragePrecision(iou_thresholds=[0.5], backend="faster_coco_eval")
    metric.update(list(map(one_class, detector(list(images)))), list(map(one_class, targets)))
    return float(metric.compute()["map_50"])
