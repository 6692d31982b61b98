"""With two objects of one class far apart, does each explanation land on its own object?

python -m benchmarks.localisation [--data path/to/coco/val] [--picture pairs.png]
"""

import argparse
import statistics
from itertools import combinations
from pathlib import Path

import numpy as np
import torch
from torchvision.ops import masks_to_boxes
from transformers import AutoModelForObjectDetection

import conceptwatch as cw
from conceptwatch.board.tiles import Row, Scene, sheet
from conceptwatch.demo.scenes import GROUNDS, OUTLINES, ground, silhouette
from examples.coco_folder import MEAN, STD, CocoFolder

from .small_models import SmallDetector, train

FAR_APART = 0.15  # the gap between the boxes, as a share of the image's longer side


def twins(count: int, seed: int):
    """48 × 144 scenes with one object in the left third and one of its class in the right."""
    random = np.random.default_rng(seed)
    images, boxes, labels = [], [], []
    for _ in range(count):
        label = int(random.integers(1, 4))
        image = ground(random.choice(GROUNDS), 144, random)[:48]
        regions = np.zeros((2, 48, 144), bool)
        for region, left in zip(regions, (0, 96), strict=True):
            region[:, left : left + 48] = silhouette(
                OUTLINES[label], 48, random.uniform(18, 28), random
            )
            image[region] = (random.uniform(0.7, 1), *random.uniform(0, 0.9, 2))
        images.append(torch.from_numpy(image).permute(2, 0, 1).float())
        boxes.append(masks_to_boxes(torch.from_numpy(regions)) + torch.tensor([0, 0, 1, 1]))
        labels.append([label] * 2)
    return torch.stack(images), {"boxes": torch.stack(boxes), "labels": torch.tensor(labels)}


def trained_detector(steps: int = 400):
    torch.manual_seed(0)
    model = SmallDetector(4)
    return train(model, model.loss, *twins(400, seed=0), steps)


def far_pairs(result: cw.Explanation) -> list[tuple[int, int]]:
    """For each image and class, the first two objects that are far apart."""
    pairs = {}
    for (i, one), (j, other) in combinations(enumerate(result.objects), 2):
        a, b = one.box, other.box
        gap = max(a[0] - b[2], b[0] - a[2], a[1] - b[3], b[1] - a[3])
        alike = (one.image, one.label) == (other.image, other.label)
        if alike and gap > FAR_APART * max(one.region.shape):
            pairs.setdefault((one.image, one.label), (i, j))
    return list(pairs.values())


def own_shares(result: cw.Explanation) -> list[float]:
    """Of the relevance on the two labelled boxes, the share on the explained one."""
    shares = []
    for pair in far_pairs(result):
        for own, other in (pair, pair[::-1]):
            heatmap = result.heatmap(own)
            masses = [heatmap[result.objects[each].region].sum() for each in (own, other)]
            shares.append(float(masses[0] / sum(masses)))
    return shares


def report(name: str, shares: list[float]) -> None:
    hits = sum(share > 0.5 for share in shares)
    print(
        f"{name}: {hits} of {len(shares)} explanations have more on their own object; own share "
        f"median {statistics.median(shares):.2f}, lowest {min(shares):.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a COCO-format folder, for pretrained DETR")
    parser.add_argument("--picture", type=Path, help="where to draw DETR's first pairs")
    options = parser.parse_args()
    task = cw.Detection(min_score=0.5)
    report("small detector", own_shares(cw.explain(trained_detector(), *twins(50, 1), task=task)))
    if options.data is None:
        return

    model = AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    labels = {name: label for label, name in model.config.id2label.items()}
    data, shares, rows = CocoFolder(options.data, labels, 448), [], []
    for image, target in map(data.__getitem__, range(len(data))):
        target.pop("masks", None)
        if len(target["labels"].unique()) == len(target["labels"]):
            continue
        # The latent estimator is the cheapest, and only heatmaps are needed here.
        options_ = {"layers": "model.input_projection", "estimator": "activation", "task": task}
        result = cw.explain(model, image[None], [target], **options_)
        shares += own_shares(result)
        for pair in far_pairs(result)[: 6 - len(rows)]:
            scenes = [
                Scene(
                    image * torch.tensor(STD)[:, None, None] + torch.tensor(MEAN)[:, None, None],
                    result.objects[index].region,
                )
                for index in pair
            ]
            tiles = [(s.heatmap(result.heatmap(i)), "") for s, i in zip(scenes, pair, strict=True)]
            name = model.config.id2label[result.objects[pair[0]].label]
            rows.append(Row(name, [(scenes[0].photo(), ""), *tiles]))
    report("DETR", shares)
    if options.picture:
        sheet(rows).save(options.picture)


if __name__ == "__main__":
    main()
