"""Do the concepts that an alert names carry its loss? They are patched by hand on new scenes.

python -m benchmarks.planted_causes --data path/to/data

An object that training never saw stands among its own cues, and among another class's. The second
scene's pass gets the named channels from the first's.
"""

import argparse
import logging
import warnings
from itertools import product
from pathlib import Path
from statistics import fmean, median

import numpy as np
import torch

from .planted_bias import BIASED, LEARNED, verdicts
from .planted_models import NETWORKS, mean_score, seed_of, trained, world_of
from .planted_scenes import World, loader, stacked
from .timing import machine

VALIDATION_IMAGES, FRESH_PAIRS, RANDOM_DRAWS = 400, 60, 5


def pairs(world: World, label: int, random):
    """The usual images, the foreign images, their masks and their boxes."""
    usual, foreign = [], []
    for _ in range(FRESH_PAIRS):
        other = random.choice([each for each in world.classes if each != label])
        layout, *grounds = random.integers(2**31, size=3)
        (image, mask), (empty, _) = (
            world.scene(label, cues, np.random.default_rng(layout), "val", is_hidden, ground)
            for cues, is_hidden, ground in (
                (world.cues(label, random), False, grounds[0]),
                (world.cues(other, random), True, grounds[1]),
            )
        )
        usual.append((image, mask))
        foreign.append((np.where((mask == label)[..., None], image, empty), mask))
    images, masks, boxes = stacked(usual)
    return images, stacked(foreign)[0], masks, boxes


def restored(model, scenes, label: int, layer: str, random, channels) -> tuple[float, float]:
    """The share of the loss that these channels restore, and as many others do."""
    (usual, foreign, *labels), module, kept = scenes, model.get_submodule(layer), []
    with module.register_forward_hook(lambda _, __, output: kept.append(output.clone())):
        high = mean_score(model, usual, *labels, label)
    low = mean_score(model, foreign, *labels, label)

    def share(chosen):
        places, calls = torch.tensor(chosen), iter(kept)
        with module.register_forward_hook(
            lambda _, __, output: output.index_copy(1, places, next(calls)[:, places])
        ):
            return (mean_score(model, foreign, *labels, label) - low) / (high - low)

    others = [each for each in range(kept[0].shape[1]) if each not in channels]
    drawn = (random.choice(others, len(channels), replace=False) for _ in range(RANDOM_DRAWS))
    return share(channels), fmean(map(share, drawn))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="holds vhr10/ and camvid/, for the odd seeds")
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11, 12, 13, 14])
    parser.add_argument("--weights", type=Path, default=Path("runs/planted"))
    options = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    print(machine())
    results, spread = [], 0
    for seed, task in product(options.seeds, NETWORKS):
        source = "real" if options.data and seed % 2 else "generated"
        case = {"seed": seed, "kind": "plain", "task": task, "source": source}
        world, random = world_of(case, options.data), np.random.default_rng(seed_of(case) + 1)
        model, truths = trained(case, world, options.weights)
        batches = loader(world.validation(VALIDATION_IMAGES, random), task, batch_size=50)
        for verdict in verdicts(model, batches):
            truth = truths.get(verdict.label, {"drop": 0})
            if verdict.status != "alert" or truth["drop"] < BIASED or truth["score"] < LEARNED:
                continue
            found = "spread"
            if verdict.concepts:
                layer, channels = verdict.concepts[0].layer, [c.index for c in verdict.concepts]
                scenes = pairs(world, verdict.label, random)
                results.append(restored(model, scenes, verdict.label, layer, random, channels))
                found = "{} {}: {:.2f}, at random {:.2f}".format(layer, channels, *results[-1])
            spread += not verdict.concepts
            print(seed, task, verdict.label, f"said {verdict.restored:.2f};", found, flush=True)
    named, chance = zip(*results, strict=True)
    print(f"{len(named)} alerts name concepts, and {spread} say that the cause is spread.")
    for title, shares in (("named", named), ("random", chance)):
        half = sum(share >= 0.5 for share in shares)
        print(f"{title} concepts: half or more restored in {half}, median {median(shares):.2f}")


if __name__ == "__main__":
    main()
