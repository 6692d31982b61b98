"""ultralytics' models with their own loss, and their own batches of bytes."""

import os
from functools import partial

import torch

from .common import CLASSES, Setup, Wrapper, objects


def loss(model, batch):
    return model(batch | {"img": batch["img"].float() / 255})[0].sum()


def module(name: str):
    os.environ["YOLO_OFFLINE"] = "true"
    from ultralytics.cfg import get_cfg
    from ultralytics.nn import modules, tasks

    modules.Conv.default_act = torch.nn.SiLU()
    kind = tasks.SegmentationModel if "-seg" in name else tasks.DetectionModel
    settings = tasks.yaml_model_load(f"{name}.yaml")
    settings["scales"]["n"] = [0.33, 0.125, 1024]
    model = kind(settings, nc=CLASSES, verbose=False)
    model.args = get_cfg()
    if name.startswith("yolo26"):
        model.end2end = True
    return Wrapper(model, loss)


def batch(images, masks):
    labels, _, boxes = objects(masks)
    return {
        "img": (255 * images).round().byte(),
        "batch_idx": torch.arange(len(images)).float(),
        "cls": labels[:, None].float(),
        "bboxes": boxes,
        "im_file": [f"scene-{float(image.sum()):.2f}.jpg" for image in images],
    }


def batch_with_masks(images, masks):
    small = masks[:, 2::4, 2::4]
    return batch(images, masks) | {"masks": (small > 0).float(), "sem_masks": small.float()}


SETUPS = {
    title + suffix: Setup(
        partial(module, name + suffix), batch_with_masks if suffix else batch, steps=400, rate=5e-3
    )
    for title, name in (("YOLOv8", "yolov8n"), ("YOLO11", "yolo11n"), ("YOLO26", "yolo26n"))
    for suffix in ("", "-seg")
}
