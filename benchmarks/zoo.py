"""The architectures that conceptwatch is tested on, built unedited with random weights."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from unittest import mock

import segmentation_models_pytorch as smp
import torch
from torch import Tensor, nn
from torchvision.models import detection, segmentation
from torchvision.ops import box_convert

import conceptwatch as cw

CLASSES = 5
NO_WEIGHTS = {"weights": None, "weights_backbone": None, "num_classes": CLASSES}
FEW_PROPOSALS = {"rpn_post_nms_top_n_test": 200, "box_detections_per_img": 30}


@dataclass(frozen=True)
class Case:
    """A model and a batch whose labels are the model's own predictions."""

    model: nn.Module
    images: Tensor | list[Tensor]
    targets: object
    task: cw.Segmentation | cw.Detection

    def explain(self, **options):
        return cw.explain(self.model, self.images, self.targets, task=self.task, **options)

    def forward(self):
        with torch.no_grad():
            return self.model(self.images)


def picture(height: int, width: int) -> Tensor:
    """Blobs of colour with some grain, in [0, 1]."""
    coarse = nn.functional.interpolate(torch.rand(1, 3, 6, 6), (height, width), mode="bilinear")
    return 0.85 * coarse[0] + 0.15 * torch.rand(3, height, width)


def calibrated(model: nn.Module, size: tuple[int, int]) -> nn.Module:
    """With their initial statistics, batch norms let a deep network's signal vanish or explode."""
    model.eval()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train()
            module.momentum = 1.0
            nn.init.uniform_(module.weight, 0.5, 1.0)
            nn.init.normal_(module.bias, std=0.1)
    with torch.no_grad():
        model(torch.stack([picture(*size) for _ in range(3)]))
    return model.eval()


def segmenter(build: Callable[[], nn.Module], size: tuple[int, int], objects: int) -> Case:
    model, images = calibrated(build(), size), picture(*size)[None]
    with torch.no_grad():
        output = model(images)
    logits = output if isinstance(output, Tensor) else output.get("out", output.get("logits"))
    predicted = nn.functional.interpolate(logits, size, mode="bilinear").argmax(1)
    largest = predicted.flatten().bincount().argsort(descending=True)[:objects]
    # The region of interest keeps the other classes from being objects too.
    return Case(model, images, predicted, cw.Segmentation(roi=torch.isin(predicted, largest)))


def boxes_of(output, size: tuple[int, int]) -> tuple[Tensor, Tensor, Tensor]:
    """Boxes, scores and labels for the first image."""
    if isinstance(output, list):
        return output[0]["boxes"], output[0]["scores"], output[0]["labels"]
    if isinstance(output, tuple):
        grid = output[0][0]
        return box_convert(grid[:4].T, "cxcywh", "xyxy"), *grid[4:].max(0)
    corners = box_convert(output.pred_boxes[0], "cxcywh", "xyxy") * torch.tensor(size[::-1] * 2)
    return corners, *output.logits[0].softmax(1)[:, :-1].max(1)


def detector(build: Callable[[tuple[int, int]], nn.Module], size, objects: int) -> Case:
    model, images = calibrated(build(size), size), picture(*size)[None]
    with torch.no_grad():
        boxes, scores, labels = boxes_of(model(images), size)
    scores = scores * (boxes[:, 2:] > boxes[:, :2] + 1).all(1)
    best = scores.argsort(descending=True, stable=True)[:objects]
    targets = [{"boxes": boxes[best], "labels": labels[best]}]
    return Case(model, images, targets, cw.Detection(min_score=0.0))


@torch.no_grad()
def labelled(model: nn.Module, size: tuple[int, int], count: int, objects: int) -> Case:
    """``count`` pictures, each with up to so many of the model's own predictions as its labels."""
    images, targets = torch.stack([picture(*size) for _ in range(count)]), []
    for output in (model(image[None]) for image in images):
        if isinstance(output, list | tuple) or "pred_boxes" in getattr(output, "keys", tuple)():
            boxes, scores, labels = boxes_of(output, size)
            scores = scores * (boxes[:, 2:] > boxes[:, :2] + 1).all(1)
            best = scores.argsort(descending=True, stable=True)[:objects]
            targets.append({"boxes": boxes[best], "labels": labels[best]})
        else:
            logits = (
                output if isinstance(output, Tensor) else output.get("out", output.get("logits"))
            )
            mask = nn.functional.interpolate(logits, size, mode="bilinear").argmax(1)[0]
            largest = mask.flatten().bincount().argsort(descending=True)[:objects]
            targets.append(mask.where(torch.isin(mask, largest), largest[0]))
    if isinstance(targets[0], Tensor):
        return Case(model, images, torch.stack(targets), cw.Segmentation())
    return Case(model, images, targets, cw.Detection(min_score=0.0))


def _smp(architecture, encoder: str, **options):
    return partial(
        segmenter, partial(architecture, encoder, encoder_weights=None, classes=CLASSES, **options)
    )


def _torchvision_segmenter(build):
    return partial(segmenter, partial(build, **NO_WEIGHTS))


def _torchvision_detector(build, **options):
    def sized(size):
        return build(min_size=min(size), max_size=max(size), **NO_WEIGHTS, **options)

    return partial(detector, sized)


def _ssd(build):
    return partial(detector, lambda size: build(**NO_WEIGHTS))


def _yolo(configuration: str, size) -> nn.Module:
    os.environ["YOLO_OFFLINE"] = "true"
    from ultralytics.nn.modules import Conv
    from ultralytics.nn.tasks import DetectionModel

    # YOLOv6's configuration changes this default for every model that is built after it.
    Conv.default_act = nn.SiLU()
    return DetectionModel(configuration, nc=CLASSES, verbose=False)


def no_backbone_download():
    """DeepForest asks torchvision for ImageNet weights even when it is told to load none."""
    untrained = partial(detection.retinanet_resnet50_fpn, weights_backbone=None)
    return mock.patch.object(detection, "retinanet_resnet50_fpn", untrained)


def _deepforest(size) -> nn.Module:
    from deepforest.models.retinanet import RetinaNetHub

    with no_backbone_download():
        return RetinaNetHub(score_thresh=0.0, min_size=min(size), max_size=max(size))


def _segformer() -> nn.Module:
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    return SegformerForSemanticSegmentation(SegformerConfig(num_labels=CLASSES))


def _detr(size) -> nn.Module:
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    backbone = ResNetConfig(out_features=["stage4"])
    return DetrForObjectDetection(DetrConfig(backbone_config=backbone, num_labels=CLASSES))


SEGMENTERS = {
    "UNet, VGG13-BN": _smp(smp.Unet, "vgg13_bn"),
    "UNet, ResNet-18": _smp(smp.Unet, "resnet18"),
    "UNet, SE-ResNet-50, scSE decoder": _smp(
        smp.Unet, "se_resnet50", decoder_attention_type="scse"
    ),
    "UNet, EfficientNet-B0": _smp(smp.Unet, "efficientnet-b0"),
    "UNet, ConvNeXt-Atto": _smp(smp.Unet, "tu-convnext_atto"),
    "UNet, RepVGG-A0": _smp(smp.Unet, "tu-repvgg_a0"),
    "FPN with GroupNorm, MobileNetV2": _smp(smp.FPN, "mobilenet_v2"),
    "LinkNet, DenseNet-121": _smp(smp.Linknet, "densenet121"),
    "DeepLabV3+, ResNet-50": _smp(smp.DeepLabV3Plus, "resnet50"),
    "DeepLabV3, ResNet-50": _torchvision_segmenter(segmentation.deeplabv3_resnet50),
    "FCN, ResNet-50": _torchvision_segmenter(segmentation.fcn_resnet50),
    "LR-ASPP, MobileNetV3": _torchvision_segmenter(segmentation.lraspp_mobilenet_v3_large),
    "SegFormer-B0": partial(segmenter, _segformer),
}
DETECTORS = {
    "RetinaNet": _torchvision_detector(detection.retinanet_resnet50_fpn, score_thresh=0.0),
    "FCOS": _torchvision_detector(detection.fcos_resnet50_fpn, score_thresh=0.0),
    "SSD300, VGG16": _ssd(detection.ssd300_vgg16),
    "SSDlite, MobileNetV3": _ssd(detection.ssdlite320_mobilenet_v3_large),
    "Faster R-CNN": _torchvision_detector(detection.fasterrcnn_resnet50_fpn, **FEW_PROPOSALS),
    "Mask R-CNN": _torchvision_detector(detection.maskrcnn_resnet50_fpn, **FEW_PROPOSALS),
    "YOLOv5n": partial(detector, partial(_yolo, "yolov5n.yaml")),
    "YOLOv6n": partial(detector, partial(_yolo, "yolov6n.yaml")),
    "DeepForest": partial(detector, _deepforest),
    "DETR": partial(detector, _detr),
}
ZOO = SEGMENTERS | DETECTORS


def build(name: str, size: tuple[int, int], objects: int = 1) -> Case:
    torch.manual_seed(0)
    return ZOO[name](size, objects)
