"""What DebiasingTransform adds to a training step, at its usual rate and at its highest.

python -m benchmarks.debiasing_speed
"""

import argparse
from functools import partial

import segmentation_models_pytorch as smp
import torch
from torch.nn.functional import cross_entropy

import conceptwatch as cw
from conceptwatch.demo.model import SmallUNet
from conceptwatch.demo.scenes import BOAT, scenes

from .setups.common import CLASSES, objects
from .timing import DEVICE, machine, medians

NETWORKS = {
    "the demo's UNet": (partial(SmallUNet, CLASSES), 64),
    "UNet, ResNet-18": (partial(smp.Unet, "resnet18", encoder_weights=None, classes=CLASSES), 256),
}
# The labels are read in one step of four.
STEPS = 8


def main() -> None:
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    print(machine())
    for name, (build, side) in NETWORKS.items():
        images, masks = (each.to(DEVICE) for each in scenes(8, 0, side).tensors)
        labels, corners, _ = objects(masks.cpu())
        boxes = [
            {"boxes": b[None], "labels": k[None]} for b, k in zip(corners, labels, strict=True)
        ]
        net = build().to(DEVICE)
        optimizer = torch.optim.AdamW(net.parameters())

        def step(net=net, optimizer=optimizer, images=images, masks=masks):
            optimizer.zero_grad()
            cross_entropy(net(images), masks).backward()
            optimizer.step()

        def treat(debias, batch):
            for _ in range(STEPS):
                debias(batch)

        calls = {
            f"{kind}, {rate:.0%} of the images": partial(
                treat, cw.DebiasingTransform({BOAT: rate}, CLASSES), (images, targets)
            )
            for kind, targets in (("masks", masks), ("boxes", boxes))
            for rate in (0.15, 0.5)
        }
        times = medians({"step": step} | calls, rounds=3)
        print(f"{name}, 8 images of {side}×{side}: a step takes {times['step']:.3f} s")
        for title in calls:
            seconds = times[title] / STEPS
            print(f"  {title}: {1e3 * seconds:.1f} ms, {seconds / times['step']:.1%}")


if __name__ == "__main__":
    main()
