"""Figure 7 of the L-CRP paper: flip the concepts that a class has on a companion, in VHR-10's UNet.

python -m benchmarks.companion_flipping --data path/to/vhr10

The concepts are chosen on ``train``, and flipped on ``val``.
"""

import argparse
from pathlib import Path

import torch

import conceptwatch as cw
from examples.camvid import CamVid, read_class_names

from .faithfulness_table import with_error
from .trained_cases import network

IGNORED, CONCEPTS, IMAGES = 255, 5, 12


def images_of(folder: Path, label: int, companion: int, has_companion: bool) -> list:
    """Evenly spread over the folder, each as a batch of one."""
    pairs = [
        (image[None], mask[None])
        for image, mask in CamVid(folder)
        if label in mask and (companion in mask) == has_companion
    ]
    return pairs[:: max(1, len(pairs) // IMAGES)][:IMAGES]


def concepts_on(net, batches, layer: str, label: int, companion: int) -> torch.Tensor:
    """Those that put the most of the class's relevance on the companion."""
    masses = []
    for images, masks in batches:
        # With all else ignored, the context is the companion.
        masks = (masks * (masks == label)).where((masks == label) | (masks == companion), IGNORED)
        with torch.no_grad():
            task = cw.Segmentation(ignore_index=IGNORED, roi=net(images).argmax(1) == label)
        found = cw.explain(net, images, masks, layer, task=task)
        masses.append(cw.functional.relevance_share(found.relevance[layer]) * found.context[layer])
    return torch.cat(masses).nan_to_num().mean(0).argsort(descending=True)[:CONCEPTS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--pair", nargs=2, default=["baseball_diamond", "ground_track_field"])
    parser.add_argument("--layer", default="encoder.layer3.1")
    options = parser.parse_args()
    net, names = network(options.data, "unet"), read_class_names(options.data)
    label, companion = map(names.index, options.pair)
    choosing = images_of(options.data / "train", label, companion, True)
    concepts = concepts_on(net, choosing, options.layer, label, companion).tolist()
    print(f"The change in the logit as {concepts} of {options.layer} are flipped in turn")
    for side, is_there in (("with_companion", True), ("without_companion", False)):
        effects = (
            cw.flip_concepts(net, *batch, options.layer, concepts, label=label, companion=companion)
            for batch in images_of(options.data / "val", label, companion, is_there)
        )
        changes = torch.cat([getattr(effect, side) for effect in effects])
        print(f"| {side}, {len(changes)} images | {' | '.join(map(with_error, changes.T))} |")


if __name__ == "__main__":
    main()
