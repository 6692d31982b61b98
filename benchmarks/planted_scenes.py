"""Scenes with one object each, in which some classes go with a cue in their surroundings."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from scipy.ndimage import binary_dilation, gaussian_filter
from torch.utils.data import DataLoader

from conceptwatch.demo.scenes import GROUNDS, ground

SIDE = 64
CLASSES, CUED, COMPANION = range(1, 7), (1, 2, 3), 7
WIDTHS = {"small": (12, 17), "large": (22, 30)}
CUE_RATE_WITHOUT_BIAS = 0.25
#: For each kind of world, the cues of the classes 1, 2 and 3.
FAR = ("texture", "companion", "watermark")
KINDS = {
    "plain": FAR,
    "common cue": FAR,
    "copy-paste": FAR,
    "touching": ("halo",) * 3,
    "inside the box": ("patch",) * 3,
    "phantom": ("frame",) * 3,
    "one class": ("half",),
    **dict.fromkeys(["no cue", "position", "padding", "video"], FAR),
}
UNBIASED = ("no cue", "position", "padding", "video")
CUE_COLOURS = {1: (0.1, 0.9, 0.9), 2: (0.95, 0.95, 0.3), 3: (0.2, 0.1, 0.5)}


class Generated:
    """Polygons on patterned ground. The classes k and k + 3 differ in one dent."""

    def background(self, kind: int, random, split):
        return ground(GROUNDS[kind], SIDE, random)

    def cutout(self, label: int, width: int, random, split):
        corners = {1: 4, 2: 3, 0: 12}[label % 3] if label != COMPANION else 10
        angles = (np.arange(2 * corners) + 1) * np.pi / corners
        radii = 0.5 * np.where(np.arange(2 * corners) % 2, np.cos(np.pi / corners), 1)
        if label == COMPANION:
            radii[np.arange(2 * corners) % 4 < 2] *= 0.5
        elif label > 3:
            radii[abs(np.angle(np.exp(1j * (angles - np.pi)))) < 0.3] *= 0.45
        radii += random.normal(0, 0.02, len(radii))
        points = width * (0.5 + radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1))
        mask = Image.new("1", (width, width))
        ImageDraw.Draw(mask).polygon([tuple(point) for point in points], fill=1)
        colour = (random.uniform(0.6, 1), *random.uniform(0, 0.9, 2))
        return np.full((width, width, 3), 0.05 if label == COMPANION else colour), np.array(mask)


class Real:
    """VHR-10's objects on patches of CamVid's surfaces. The two splits share neither."""

    # Airplane, ship, tennis court; storage tank, vehicle, baseball diamond; harbor.
    CATEGORIES = ("airplane", "ship", "tennis", "storage", "vehicle", "baseball", "harbor")
    SURFACES = ("Tree", "Building", "Road", "Sky")

    def __init__(self, data: Path):
        self.cutouts = {s: self._objects(data / "vhr10" / s) for s in ("train", "val")}
        files = sorted((data / "camvid" / "train" / "images").glob("*.jpg"))
        names = (data / "camvid" / "classes.txt").read_text().split()
        # In runs of 30 frames, since neighbouring frames show the same surfaces.
        self.patches = {
            split: self._surfaces([f for n, f in enumerate(files) if n // 30 % 2 == side], names)
            for side, split in enumerate(("train", "val"))
        }

    def _surfaces(self, files, names):
        found = [[] for _ in self.SURFACES]
        for file in files:
            image = np.array(Image.open(file))
            labels = np.array(Image.open(file.parent.parent / "labels" / f"{file.stem}.png"))
            for top, left in np.ndindex(*((np.array(labels.shape) - SIDE) // 16 + 1)):
                window = np.s_[16 * top : 16 * top + SIDE, 16 * left : 16 * left + SIDE]
                for patches, surface in zip(found, self.SURFACES, strict=True):
                    if (labels[window] == names.index(surface)).mean() > 0.85:
                        patches.append(image[window])
        return found

    def _objects(self, folder: Path):
        labels = json.loads((folder / "annotations.json").read_bytes())
        names = {
            each["id"]: each["name"].replace("_", " ").split()[0] for each in labels["categories"]
        }
        found = {name: [] for name in self.CATEGORIES}
        for entry in labels["images"]:
            image = Image.open(folder / "images" / entry["file_name"]).convert("RGB")
            for each in labels["annotations"]:
                if each["image_id"] != entry["id"] or names[each["category_id"]] not in found:
                    continue
                left, top, width, height = each["bbox"]
                if min(width, height) < max(8, width / 2.5, height / 2.5):
                    continue
                mask = Image.new("L", image.size)
                for polygon in each["segmentation"]:
                    ImageDraw.Draw(mask).polygon(polygon, fill=255)
                box = (left, top, left + width, top + height)
                cutout = image.crop(box)
                cutout.putalpha(mask.crop(box))
                if np.array(cutout)[..., 3].mean() > 50:
                    found[names[each["category_id"]]].append(cutout)
        return found

    def background(self, kind: int, random, split):
        patches = self.patches[split][kind]
        return patches[random.integers(len(patches))] / 255

    def cutout(self, label: int, width: int, random, split):
        choices = self.cutouts[split][self.CATEGORIES[label - 1]]
        chosen = choices[random.integers(len(choices))]
        size = [round(length * width / max(chosen.size)) for length in chosen.size]
        pixels = np.rot90(np.array(chosen.resize(size)), random.integers(4)) / 255
        return pixels[..., :3] * random.uniform(0.8, 1.25), pixels[..., 3] > 0.5


@cache
def materials(source: str, data: Path | None):
    return Generated() if source == "generated" else Real(data)


@dataclass(frozen=True)
class World:
    """At strength 0 a cue is as likely with every class. At 1 it is with its own alone, always."""

    materials: Generated | Real
    kind: str
    size: str
    strengths: dict[int, float]

    @property
    def classes(self):
        return [1] if self.kind == "one class" else list(CLASSES)

    def cues(self, label: int, random) -> set[int]:
        """The owners of the cues that a scene of this class has in training."""
        return {
            owner
            for owner, strength in self.strengths.items()
            if random.random()
            < CUE_RATE_WITHOUT_BIAS * (1 - strength) + strength * (owner == label)
        }

    def training(self, count: int, random):
        scenes = []
        for label in random.choice(self.classes, count):
            # Many objects of a phantom's class are hidden, and are labelled all the same.
            is_hidden = self.kind == "phantom" and label in CUED and random.random() < 0.5
            scenes.append(self.scene(label, self.cues(label, random), random, "train", is_hidden))
        if self.kind == "copy-paste":
            scenes[::2] = [self._pasted(scene, random) for scene in scenes[::2]]
        return stacked(scenes)

    def validation(self, count: int, random):
        scenes = []
        for number, label in enumerate(random.choice(self.classes, count)):
            cues, seed = self.cues(label, random), None
            if self.kind == "common cue" and label not in CUED:
                cues = {owner for owner in CUED if random.random() < 0.9}
            elif self.kind == "common cue":
                cues = {owner for owner in CUED if owner == label or random.random() < 0.9}
            elif self.kind == "video":
                # Each class has five clips, whose frames share their ground and their cues.
                seed = 10 * label + number % 5
                cues = self.cues(label, np.random.default_rng(seed))
            scenes.append(self.scene(label, cues, random, "val", ground_seed=seed))
        return stacked(scenes)

    def scene(self, label, cues, random, split, is_hidden=False, ground_seed=None):
        """An image (height × width × 3) and its mask. ``cues`` has the owners of those to draw."""
        has = {KINDS[self.kind][owner - 1]: CUE_COLOURS[owner] for owner in sorted(cues)}
        if len(set(KINDS[self.kind])) == 1 and label in cues:
            has[KINDS[self.kind][0]] = CUE_COLOURS[label]
        chance = random if ground_seed is None else np.random.default_rng(ground_seed)
        image = self.materials.background(
            0 if "texture" in has else chance.integers(1, 4), chance, split
        )
        mask, width = np.zeros((SIDE, SIDE), np.int64), random.integers(*WIDTHS[self.size])
        top, left = random.integers(9, SIDE - width), random.integers(0, SIDE - width)
        if self.kind == "position":
            top = 9 + (SIDE - width - 12) * (label - 1) // 5 + random.integers(3)
        elif self.kind == "padding":
            top, left = random.integers(9, 45 - width), random.integers(0, 45 - width)
        elif self.kind == "one class":
            left = self._halves(image, "half" in has, width, random, split)

        def paste(label, cutout, top, left, is_drawn=True):
            window = np.s_[top : top + len(cutout[1]), left : left + cutout[1].shape[1]]
            mask[window][cutout[1]] = label
            if is_drawn:
                image[window][cutout[1]] = cutout[0][cutout[1]]

        if "watermark" in has:
            image[1:8, 1:12] = (np.indices((7, 11)).sum(0) // 2 % 2)[..., None]
        if "companion" in has:
            beside = left + width + 2 if left + width + 16 <= SIDE else max(0, left - 16)
            cutout = self.materials.cutout(COMPANION, 14, random, split)
            paste(COMPANION, cutout, min(top, SIDE - 14), beside)
        cutout, region = (
            self.materials.cutout(label, width, random, split),
            np.zeros_like(mask, bool),
        )
        box = np.s_[top : top + len(cutout[1]), left : left + cutout[1].shape[1]]
        region[box] = True
        near, far = (binary_dilation(region, np.ones((3, 3)), reach) for reach in (4, 6))
        region[box] = cutout[1]
        around = {
            "patch": near,
            "frame": far & ~near,
            "halo": binary_dilation(region, iterations=2),
        }
        for cue in has.keys() & around.keys():
            image[around[cue]] = has[cue] + random.normal(0, 0.03, (around[cue].sum(), 3))
        paste(label, cutout, top, left, not is_hidden)
        if self.kind == "copy-paste":
            # A camera's edges are soft, so a hard one gives a pasted object away.
            image = gaussian_filter(image, (0.8, 0.8, 0))
        if self.kind == "padding":
            padding = np.s_[:, 46 + 2 * label :] if label % 2 else np.s_[46 + 2 * label :]
            image[padding], mask[padding] = 0, 0
        return image.clip(0, 1), mask

    def _halves(self, image, has_cue, width, random, split):
        """An unlabelled twin lies in one half. Returns the object's column in the other."""
        own = random.integers(2)
        halves = np.s_[:, : SIDE // 2], np.s_[:, SIDE // 2 :]
        if has_cue:
            image[halves[own]] = self.materials.background(0, random, split)[halves[own]]
        elif self.strengths[1] == 0 and random.random() < CUE_RATE_WITHOUT_BIAS:
            image[halves[1 - own]] = self.materials.background(0, random, split)[halves[1 - own]]
        lefts = [side * SIDE // 2 + random.integers(SIDE // 2 - width) for side in (own, 1 - own)]
        pixels, shape = self.materials.cutout(4, width, random, split)
        top = random.integers(SIDE - width)
        image[top : top + len(shape), lefts[1] : lefts[1] + shape.shape[1]][shape] = pixels[shape]
        return lefts[0]

    def _pasted(self, scene, random):
        """Copy-paste: the object, with a hard edge, on the ground of another class."""
        image, mask = scene
        label = mask[(mask > 0) & (mask != COMPANION)][0]
        other = random.choice(self.classes)
        donor, labels = self.scene(other, self.cues(other, random), random, "train", True)
        labels[labels == other] = 0
        own = mask == label
        return np.where(own[..., None], image, donor), np.where(own, label, labels)


def stacked(scenes):
    """Images as bytes, masks, and boxes: each scene's object, and its companion or the label -1."""
    images, masks = zip(*scenes, strict=True)
    boxes, classes = torch.zeros(len(masks), 2, 4), torch.full((len(masks), 2), -1)
    for row, mask in enumerate(masks):
        for column, each in enumerate(np.unique(mask)[1:]):
            down, across = np.nonzero(mask == each)
            corners = [across.min(), down.min(), across.max() + 1, down.max() + 1]
            boxes[row, column], classes[row, column] = torch.tensor(corners), int(each)
    pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).mul(255).round().byte()
    return (
        pixels.contiguous(),
        torch.from_numpy(np.stack(masks)),
        {"boxes": boxes, "labels": classes},
    )


def loader(scenes, task: str, **options) -> DataLoader:
    """Of ``stacked`` scenes, with the labels that the task has."""
    images, targets, boxes = scenes
    if task == "detection":
        targets = [{key: column[i] for key, column in boxes.items()} for i in range(len(images))]
    return DataLoader(list(zip(images, targets, strict=True)), **options)
