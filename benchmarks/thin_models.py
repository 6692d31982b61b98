"""Networks of real depth and hardly any width. Their time is the host's, as it is beside a GPU."""

import segmentation_models_pytorch as smp
import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.resnet import BasicBlock

from . import zoo

WIDTH, SIZE = 4, (32, 32)


class ThinResNet(nn.Sequential):
    """ResNet-18's layers."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, WIDTH, 7, 2, 3, bias=False), nn.BatchNorm2d(WIDTH), nn.ReLU(True)
        )
        self.layer1 = nn.Sequential(
            nn.MaxPool2d(3, 2, 1), BasicBlock(WIDTH, WIDTH), BasicBlock(WIDTH, WIDTH)
        )
        for number in (2, 3, 4):
            shortcut = nn.Sequential(
                nn.Conv2d(WIDTH, WIDTH, 1, 2, bias=False), nn.BatchNorm2d(WIDTH)
            )
            blocks = BasicBlock(WIDTH, WIDTH, 2, shortcut), BasicBlock(WIDTH, WIDTH)
            self.add_module(f"layer{number}", nn.Sequential(*blocks))


class ThinUNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = ThinResNet()
        self.decoder = smp.decoders.unet.decoder.UnetDecoder([3] + [WIDTH] * 5, [WIDTH] * 5)
        self.head = nn.Conv2d(WIDTH, zoo.CLASSES, 3, padding=1, bias=False)

    def forward(self, images):
        features = [images]
        for stage in self.encoder:
            features.append(stage(features[-1]))
        return self.head(self.decoder(features))


def retinanet():
    levels = {"layer2": "0", "layer3": "1", "layer4": "2"}
    extra = detection.retinanet.LastLevelP6P7(WIDTH, WIDTH)
    backbone = BackboneWithFPN(ThinResNet(), levels, [WIDTH] * 3, WIDTH, extra)
    return detection.RetinaNet(backbone, zoo.CLASSES, *SIZE, score_thresh=0.0)


def segformer():
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    config = SegformerConfig(
        num_labels=zoo.CLASSES,
        hidden_sizes=[WIDTH] * 4,
        num_attention_heads=[1] * 4,
        decoder_hidden_size=WIDTH,
        initializer_range=0.3,
    )
    return SegformerForSemanticSegmentation(config)


THIN = {"UNet": ThinUNet, "RetinaNet": retinanet, "SegFormer": segformer}


def build(name: str, images: int) -> zoo.Case:
    torch.manual_seed(0)
    return zoo.labelled(zoo.calibrated(THIN[name](), SIZE), SIZE, images, objects=4)
