"""Table I of the Crown-CAM paper, on held-out NEON tiles.

python -m benchmarks.crown_table --data path/to/neon [--picture crowns.png]
"""

import argparse
import time
from pathlib import Path

import torch

import conceptwatch as cw
from conceptwatch.board.tiles import Row, Scene, sheet
from conceptwatch.functional.regions import box_region
from examples.crown_detectors import DETECTORS

from .crown_models import ap50, tiles, trained
from .timing import machine

METHODS = ["crown_cam", "score_cam", "eigen_cam", "grad_cam"]
CONFIDENT, PICTURED = 0.4, 3


@torch.no_grad()
def baselines(detector, images) -> dict[str, torch.Tensor]:
    boxes = [found["boxes"][found["scores"] >= CONFIDENT] for found in detector(list(images))]
    filled = torch.stack([box_region(own, images.shape[2:]) for own in boxes]).float()
    return {"all ones": torch.ones_like(filled), "predicted boxes, filled": filled}


def cells(cams, targets) -> str:
    """FG and BG in %, each with its standard error over the tiles."""
    pairs = zip(cams, targets, strict=True)
    values = 100 * torch.tensor([[*cw.functional.cam_iou([c], [t]).values()] for c, t in pairs])
    errors = values.std(0) / len(values) ** 0.5
    return " | ".join(f"{m:.1f} ± {e:.1f}" for m, e in zip(values.mean(0), errors, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--detectors", nargs="+", choices=DETECTORS, default=DETECTORS)
    parser.add_argument("--width", type=int, default=64, help="the paper's is 256")
    parser.add_argument("--cap", type=int, default=16, help="maps for Augmented Score-CAM")
    parser.add_argument("--picture", type=Path)
    options = parser.parse_args()
    (images, targets), rows = tiles(options.data, "report"), []
    print(f"{machine()}; {len(images)} tiles")
    for name in options.detectors:
        detector, started = trained(name, options.data, options.width), time.perf_counter()
        maps = cw.cam.compute(detector, images, METHODS)
        spent = (time.perf_counter() - started) / len(images)
        capped = cw.cam.augmented_score_cam(detector, images, channels=options.cap)
        maps[f"augmented_score_cam, {options.cap} maps"] = capped
        print(f"\nAP50 {ap50(detector, images, targets):.2f}; {METHODS} take {spent:.0f} s a tile")
        print(f"| {name} | FG | BG |\n|{' --- |' * 3}")
        for method, cams in (maps | baselines(detector, images)).items():
            print(f"| {method} | {cells(cams, targets)} |", flush=True)
        for place in torch.linspace(1, len(images) - 2, PICTURED).long().tolist():
            scene = Scene(images[place], torch.zeros(images.shape[2:], dtype=torch.bool))
            shown = [(scene.with_boxes(scene.photo(), targets[place]["boxes"], "#0fa"), "labels")]
            rows.append(
                Row(name, shown + [(scene.heatmap(v[place], 1.5), k) for k, v in maps.items()])
            )
        if options.picture:
            sheet(rows).save(options.picture)


if __name__ == "__main__":
    main()
