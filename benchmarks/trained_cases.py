"""VHR-10's trained networks, with crops around objects, for the L-CRP paper's tables."""

import random
from dataclasses import dataclass
from pathlib import Path

import torch

import conceptwatch as cw
from examples.camvid import CamVid

from .vhr10 import Boxes, load

SIDE, LARGEST = 160, 112
_ENCODER = ["layer1.0.bn1", "layer1.1.bn1", "layer2.0.bn1", "layer2.1.bn1"]
_ENCODER += ["layer3.0.bn1", "layer3.1.bn1", "layer4.0.bn1"]
#: Norms across the depth.
LAYERS = {
    "unet": [f"encoder.{name}" for name in _ENCODER[1:]]
    + [f"decoder.blocks.{block}.conv1.1" for block in (0, 2)],
    "fcos": [f"backbone.body.{name}" for name in _ENCODER[:6]]
    + [f"head.classification_head.conv.{place}" for place in (1, 7)],
}


@dataclass(frozen=True)
class Crop:
    """A batch of one image. Its targets have one object, whose class is ``label``."""

    images: torch.Tensor
    targets: torch.Tensor | list[dict]
    label: int


def network(data: Path, name: str):
    net = load(data, name)[0]
    if name == "fcos":
        # So that objects keep the size that they had in training.
        net.transform.min_size, net.transform.max_size = (SIDE,), SIDE
    return net


def task_for(net, crop: Crop):
    """Under it, the crop's one object is all that is explained."""
    if not torch.is_tensor(crop.targets):
        return cw.Detection(min_score=0.25)
    with torch.no_grad():
        return cw.Segmentation(roi=net(crop.images).argmax(1) == crop.label)


def crops(data: Path, name: str, per_class: int) -> list[Crop]:
    """Of ``val``: for each class at most one an image, around an object that fits."""
    boxes, masks, chance = Boxes(data / "val", False), CamVid(data / "val"), random.Random(0)
    places = {file.name: place for place, file in enumerate(masks.files)}
    found: list[Crop] = []
    for index in chance.sample(range(len(boxes)), len(boxes)):
        image, target = boxes[index]
        fits = (target["boxes"][:, 2:] - target["boxes"][:, :2]).amax(1) <= LARGEST
        for label in target["labels"][fits].unique().tolist():
            if sum(each.label == label for each in found) == per_class:
                continue
            box = chance.choice(target["boxes"][fits & (target["labels"] == label)])
            left, top = (
                min(max(int(middle) - SIDE // 2 + chance.randint(-16, 16), 0), length - SIDE)
                for middle, length in zip((box[:2] + box[2:]) / 2, image.shape[:0:-1], strict=True)
            )
            window = ..., slice(top, top + SIDE), slice(left, left + SIDE)
            normalised, mask = masks[places[boxes.labels["images"][index]["file_name"]]]
            if name == "unet":
                own = normalised[window][None], (mask[window] == label)[None] * label
            else:
                moved = box - torch.tensor([left, top] * 2)
                own = image[window][None], [{"boxes": moved[None], "labels": torch.tensor([label])}]
            found.append(Crop(*own, label))
    return found
