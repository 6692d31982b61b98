"""Trains the planted-bias benchmark's networks, and measures what each class truly relies on.

The truth is written out here, so that it owes nothing to the code that is judged by it.
"""

import zlib
from pathlib import Path

import numpy as np
import torch
from torchvision.ops import box_iou

from .planted_scenes import COMPANION, CUED, UNBIASED, WIDTHS, World, materials, stacked
from .small_models import SmallDetector, SmallSegmenter, train

STRENGTHS = (0.8, 0.95, 1.0, 0.0, 0.9)
TRUTH_SCENES, CLOSE_SCENES = 200, 1000
#: A drop from this on is a bias. One that is so close to it is measured anew, on more scenes.
BIASED, CLOSE = 0.25, 0.1
NETWORKS = {"segmentation": SmallSegmenter, "detection": SmallDetector}


def seed_of(case: dict) -> int:
    return zlib.crc32(repr(sorted(case.items())).encode())


def world_of(case: dict, data: Path | None) -> World:
    turn, kind = seed_of(case), case["kind"]
    strengths = {owner: STRENGTHS[(turn + owner) % len(STRENGTHS)] for owner in CUED}
    if kind in UNBIASED:
        strengths = dict.fromkeys(CUED, 0.0)
    elif kind == "one class":
        strengths = {1: float((case["seed"] + (case["task"] == "detection")) % 3 > 0)}
    elif kind in ("common cue", "phantom", "copy-paste"):
        strengths = dict.fromkeys(CUED, 1.0)
    return World(materials(case["source"], data), kind, list(WIDTHS)[turn // 5 % 2], strengths)


def new_model(task: str, world: World, random):
    model, (images, masks, boxes) = NETWORKS[task](COMPANION + 1), world.training(2400, random)
    return train(model, model.loss, images / 255, masks if task == "segmentation" else boxes, 600)


def trained(case: dict, world: World, folder: Path):
    """The network and its ``truths`` by label. Both are kept in ``folder`` for the next run."""
    model = NETWORKS[case["task"]](COMPANION + 1)
    file = folder / f"{'-'.join(map(str, case.values()))}.pt"
    if not file.exists():
        torch.manual_seed(seed_of(case))
        random = np.random.default_rng(seed_of(case))
        model = new_model(case["task"], world, random)
        found = {label: truths(model, world, label, random) for label in world.classes}
        folder.mkdir(parents=True, exist_ok=True)
        torch.save((model.state_dict(), found), file)
    weights, found = torch.load(file)
    model.load_state_dict(weights)
    return model.eval(), found


def truths(model, world: World, label: int, random) -> dict[str, float]:
    """On new scenes with objects that training never saw, and no pixel pasted afterwards.

    ``drop`` is the share of its score that the class loses among the other classes' cues, and
    ``phantom`` the share that its own cues bring up without it, beyond what the others' do.
    """

    def score(is_usual: bool, is_hidden: bool, count: int = TRUTH_SCENES) -> float:
        scenes = []
        for _ in range(count):
            others = [other for other in world.classes if other != label]
            cues = world.cues(label if is_usual else random.choice(others or [0]), random)
            if world.kind == "common cue" and label in CUED:
                cues = {k for k in CUED if (is_usual if k == label else random.random() < 0.9)}
            scenes.append(world.scene(label, cues, random, "val", is_hidden))
        return mean_score(model, *stacked(scenes), label)

    usual = max(score(True, False), 1e-9)
    drop = 1 - score(False, False) / usual
    if abs(drop - BIASED) < CLOSE:
        usual = max(score(True, False, CLOSE_SCENES), 1e-9)
        drop = 1 - score(False, False, CLOSE_SCENES) / usual
    return {
        "score": usual,
        "drop": drop,
        "phantom": (score(True, True) - score(False, True)) / usual,
    }


@torch.no_grad()
def mean_score(model, images, masks, boxes, label: int) -> float:
    if isinstance(model, SmallSegmenter):
        own, chances = masks == label, model(images / 255).softmax(1)[:, label]
        return float(((chances * own).sum((1, 2)) / own.sum((1, 2))).mean())
    scores = []
    for found, box in zip(model(images / 255), boxes["boxes"][:, :1], strict=True):
        right = (found["labels"] == label) & (box_iou(found["boxes"], box)[:, 0] >= 0.5)
        scores.append(max(found["scores"][right].tolist(), default=0))
    return float(np.mean(scores))
