"""Crown-CAM under other readings of the steps that its paper leaves open, one step at a time.

python -m benchmarks.crown_readings --data path/to/neon

None of its tiles is among those of ``crown_table``.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import torch
from torchvision.ops import box_iou

import conceptwatch as cw
from conceptwatch.cam.activations import Activations, Frame, unit_range
from conceptwatch.cam.crown import kl_divergences, score_maps
from examples.crown_detectors import DETECTORS

from .crown_models import tiles, trained


@dataclass(frozen=True)
class Reading:
    """The defaults are the package's."""

    maps: str = "scaled"
    pairs: str = "overlap"
    variance: float = 0.7
    min_score: float = 0.25
    is_rescaled: bool = True


READINGS = {
    "ours": Reading(),
    "the signed maps in the sum": Reading(maps="signed"),
    "their positive parts": Reading(maps="positive"),
    "each divided by its largest magnitude": Reading(maps="divided"),
    "all of the detector's boxes": Reading(min_score=0),
    "the signed maps and all boxes": Reading(maps="signed", min_score=0),
    "no final scaling": Reading(is_rescaled=False),
    "a Gaussian twice as wide": Reading(variance=2.8),
    "a Gaussian half as wide": Reading(variance=0.175),
    "boxes paired by their rank": Reading(pairs="rank"),
    "boxes paired even without overlap": Reading(pairs="any"),
    "equal weights, without the masked images": Reading(pairs="none"),
}
MAPS = {
    "signed": lambda maps: maps,
    "scaled": unit_range,
    "positive": torch.relu,
    "divided": lambda maps: maps / maps.abs().amax((1, 2), keepdim=True),
}


@torch.no_grad()
def masked_passes(detector, image):
    """The more distinct half of the maps, the image's boxes, and those of each masked image."""
    levels = []
    with detector.backbone.register_forward_hook(lambda _, __, out: levels.extend(out.values())):
        [original] = detector([image])
    size = image.shape[1:]
    activations = Activations([level[0] for level in levels], Frame(size, (0, 0), size, size))
    numbers = activations.varying()
    order = kl_divergences(activations, numbers).argsort(descending=True)
    distinct = sorted(numbers[place] for place in order[: len(numbers) // 2])
    maps = torch.cat([*activations.maps(distinct)])
    return maps, original, [detector([mask * image])[0] for mask in unit_range(maps)]


def box_scores(original, masked, pairs: str):
    """Equation 3."""
    overlaps, scores = box_iou(masked["boxes"], original["boxes"]), masked["scores"]
    if not overlaps.numel():
        return 0 * scores
    overlap, partner = overlaps.max(1)
    if pairs == "rank":
        count = min(overlaps.shape)
        paired = overlaps.diagonal() + (original["scores"][:count] - scores[:count]).abs()
        return torch.cat([paired, 0 * scores[count:]])
    paired = overlap + (original["scores"][partner] - scores).abs()
    return paired if pairs == "any" else paired * (overlap > 0)


def crown_cam(maps, original, masked, reading: Reading):
    def confident(found):
        least = min(reading.min_score, max(original["scores"].tolist(), default=0) / 2)
        return {key: column[found["scores"] >= least] for key, column in found.items()}

    weights = torch.ones_like(maps)
    if reading.pairs != "none":
        masked = list(map(confident, masked))
        scores = [box_scores(confident(original), each, reading.pairs) for each in masked]
        local = score_maps([each["boxes"] for each in masked], scores, maps, reading.variance)
        weights = local.exp() * (local.amax((1, 2), keepdim=True) > 0)
    cam = ((weights * MAPS[reading.maps](maps)).sum(0) / weights.sum(0).clamp(min=1)).relu()
    return unit_range(cam) if reading.is_rescaled else cam.clamp(max=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--detectors", nargs="+", choices=DETECTORS, default=DETECTORS)
    options = parser.parse_args()
    images, targets = tiles(options.data, "choose")
    for name in options.detectors:
        detector = trained(name, options.data)
        passes = [masked_passes(detector, image) for image in images]
        print(f"\n| {name} | FG | BG |\n|{' --- |' * 3}")
        for title, reading in READINGS.items():
            cams = torch.stack([crown_cam(*each, reading) for each in passes])
            fg, bg = cw.functional.cam_iou(cams, targets).values()
            print(f"| {title} | {100 * fg:.1f} | {100 * bg:.1f} |", flush=True)


if __name__ == "__main__":
    main()
