"""Verdicts on photographs with nothing planted: how stable they are, and how often chance alerts.

python -m benchmarks.photo_alerts --data path/to/data --model camvid
"""

import argparse
import logging
import random
from collections import Counter, defaultdict
from pathlib import Path
from unittest import mock

from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader
from transformers import AutoModelForObjectDetection

import conceptwatch as cw
from conceptwatch.bias.swapper import Swapper
from examples.camvid import CamVid, read_class_names
from examples.coco import collate
from examples.coco_folder import CocoFolder

from .camvid_models import trained
from .timing import machine
from .watching import validate


def camvid(data: Path, size: int):
    batches = DataLoader(CamVid(data / "camvid" / "test"), 8)
    return trained("UNet", data / "camvid"), batches, read_class_names(data / "camvid")


def detr(data: Path, size: int):
    model = AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    labels = {name: label for label, name in model.config.id2label.items()}
    batches = DataLoader(CocoFolder(data / "coco" / "val", labels, size), collate_fn=collate)
    return model, batches, model.config.id2label


def donors_assigned_at_random(seed: int):
    """Each pair of donors trades its roles on the toss of a coin, so there is nothing to find."""
    score_swaps = Swapper.score_swaps

    def tossed(swapper, swaps):
        known = set(swapper.scores)
        score_swaps(swapper, swaps)
        for swap in swapper.scores.keys() - known:
            if random.Random(repr((seed, swap.spec))).random() < 0.5:
                swapper.scores[swap] = swapper.scores[swap][::-1]

    return mock.patch.object(Swapper, "score_swaps", tossed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="holds camvid/ and coco/")
    parser.add_argument("--model", choices=("camvid", "detr"), required=True)
    parser.add_argument("--size", type=int, default=448, help="the shorter side of DETR's images")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--random-seeds", type=int, default=2)
    parser.add_argument("--max-swaps", type=int)
    parser.add_argument("--logdir", default="runs", help="where the evidence pictures go")
    options = parser.parse_args()
    logging.disable(logging.INFO)
    model, batches, names = {"camvid": camvid, "detr": detr}[options.model](
        options.data, options.size
    )

    def verdicts(seed: int, logger) -> list[cw.Verdict]:
        monitor = cw.ContextBiasMonitor(
            names, concepts=False, seed=seed, max_swaps=options.max_swaps
        )
        figures = validate(model, batches, monitor, logger=logger, default_root_dir=options.logdir)
        cost = (figures[f"cost/context_bias/{name}"] for name in ("swaps", "seconds"))
        print("seed {}: {:.0f} swaps in {:.0f} s".format(seed, *cost), flush=True)
        return monitor.verdicts

    by_class = defaultdict(list)
    for seed in range(options.seeds):
        for verdict in verdicts(seed, TensorBoardLogger(options.logdir, options.model, seed)):
            by_class[verdict.name].append(verdict)
    tested = {k: own for k, own in by_class.items() if any(v.status != "not testable" for v in own)}
    print(f"{machine()}\n\n| class | verdicts | reliance | against |\n| --- | --- | --- | --- |")
    for name, own in tested.items():
        counts = Counter(verdict.status for verdict in own).most_common()
        values = [verdict.reliance for verdict in own if verdict.status != "not testable"]
        against = Counter(v.neighbours[0] if v.neighbours else "backgrounds" for v in own)
        summary = ", ".join(f"{count} {status}" for status, count in counts)
        span = f"{min(values):.2f} to {max(values):.2f}"
        print(f"| {name} | {summary} | {span} | {max(against, key=against.get)} |")
    everything = [verdict.status for own in tested.values() for verdict in own]
    changed = sum(
        len(own) - Counter(v.status for v in own).most_common(1)[0][1] for own in tested.values()
    )
    print(f"\nOf {len(everything)} verdicts, {changed} differ from their class's usual one, and")
    print(f"{everything.count('undecided')} are undecided. Never testable:")
    for name in sorted(by_class.keys() - tested.keys()):
        print(f"  {by_class[name][0]}")

    by_chance = Counter()
    for seed in range(options.random_seeds):
        with donors_assigned_at_random(seed):
            by_chance.update(verdict.status for verdict in verdicts(seed, False))
    print(f"With donors assigned at random: {dict(by_chance)}")


if __name__ == "__main__":
    main()
