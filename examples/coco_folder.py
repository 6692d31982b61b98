"""A folder with annotations.json in COCO's format, and images/.

An object's outline is its polygon, or its "instance" number's pixels in instances/NAME.png. With
outlines, background means outside the object itself, and not outside its box.
"""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch.utils.data import Dataset
from torchvision import tv_tensors
from torchvision.transforms import v2

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class CocoFolder(Dataset):
    def __init__(self, folder: Path, label_of_name: dict[str, int], size: int, augment=None):
        self.folder = folder
        data = json.loads((folder / "annotations.json").read_bytes())
        self.images = data["images"]
        known = {name.casefold(): label for name, label in label_of_name.items()}
        self.labels = {c["id"]: known.get(c["name"].strip().casefold()) for c in data["categories"]}
        if unknown := [c["name"] for c in data["categories"] if self.labels[c["id"]] is None]:
            print(f"Left out, as the model has no such class: {', '.join(unknown)}")
        self.annotations = defaultdict(list)
        for annotation in data["annotations"]:
            # Some exports hold the flag as text.
            is_crowd = int(annotation.get("iscrowd") or 0)
            if self.labels[annotation["category_id"]] is not None and not is_crowd:
                self.annotations[annotation["image_id"]].append(annotation)
        self.transform = v2.Compose(
            [
                v2.ToImage(),
                v2.ConvertBoundingBoxFormat("XYXY"),
                v2.Resize(size, max_size=size * 5 // 3),
                augment or v2.Identity(),
                v2.ToDtype(torch.float32, scale=True),
                v2.Normalize(MEAN, STD),
            ]
        )

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        entry = self.images[index]
        annotations = self.annotations[entry["id"]]
        image = Image.open(self.folder / "images" / entry["file_name"]).convert("RGB")
        boxes = torch.tensor([a["bbox"] for a in annotations], dtype=torch.float32).view(-1, 4)
        target = {
            "boxes": tv_tensors.BoundingBoxes(boxes, format="XYWH", canvas_size=image.size[::-1]),
            "labels": torch.tensor([self.labels[a["category_id"]] for a in annotations]).long(),
        }
        instances = self.folder / "instances" / Path(entry["file_name"]).with_suffix(".png")
        masks = []
        if annotations and instances.exists():
            numbers = np.array(Image.open(instances))
            masks = [numbers == a["instance"] for a in annotations]
        elif all(map(_has_polygons, annotations)):
            masks = [outline(a, image.size) for a in annotations]
        if masks:
            target["masks"] = tv_tensors.Mask(np.stack(masks).astype(np.uint8))
        return self.transform(image, target)


def outline(annotation: dict, size: tuple[int, int]) -> np.ndarray:
    mask = Image.new("1", size)
    for polygon in annotation["segmentation"]:
        ImageDraw.Draw(mask).polygon(polygon, fill=1)
    return np.array(mask)


def _has_polygons(annotation: dict) -> bool:
    return isinstance(polygons := annotation.get("segmentation"), list) and bool(polygons)


def as_lists(pairs):
    """Collates images of any sizes, as torchvision's detectors take them."""
    return [list(side) for side in zip(*pairs, strict=True)]
