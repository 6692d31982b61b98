"""The trained models on which the L-CRP paper's tables are made again."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from examples.camvid import CamVid

from .camvid_models import trained
from .planted_models import new_model
from .planted_scenes import CUED, World, materials


@dataclass(frozen=True)
class TrainedCase:
    """``batches`` have one image each. ``layers`` are batch norms across the depth."""

    model: torch.nn.Module
    batches: list
    layers: list[str]


def _street(name: str, layers: list[str], data: Path, images: int) -> TrainedCase:
    frames = CamVid(data / "camvid" / "test")
    chosen = np.linspace(0, len(frames) - 1, images).astype(int)
    batches = [(image[None], mask[None]) for image, mask in map(frames.__getitem__, chosen)]
    return TrainedCase(trained(name, data / "camvid"), batches, layers)


def _detector(data: Path, images: int) -> TrainedCase:
    """The planted-bias benchmark's, on real cut-outs, at a middling strength."""
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    world = World(materials("real", data), "plain", "large", dict.fromkeys(CUED, 0.5))
    model = new_model("detection", world, random)
    pixels, _, boxes = world.validation(images, random)
    pixels = pixels / 255
    batches = [
        (pixels[i : i + 1], {k: v[i : i + 1] for k, v in boxes.items()}) for i in range(images)
    ]
    return TrainedCase(model, batches, ["trunk.fine.2.1", "trunk.coarse.1.1", "trunk.merge.1"])


def cases(data: Path, frames: int, scenes: int):
    encoder = ["encoder.model.layer2.0.bn2", "encoder.model.layer4.0.bn1"]
    yield "UNet", _street("UNet", [*encoder, "decoder.blocks.1.conv2.1"], data, frames)
    yield "DeepLabV3+", _street("DeepLabV3+", [*encoder, "decoder.block2.1"], data, frames)
    yield "detector", _detector(data, scenes)
