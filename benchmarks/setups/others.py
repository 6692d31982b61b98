"""TorchGeo, MONAI, RF-DETR, and a UNet with deep supervision."""

from functools import partial

import torch
from torch import nn
from torch.nn.functional import cross_entropy, interpolate
from torchvision.models import detection
from torchvision.ops import MultiScaleRoIAlign

from conceptwatch.demo.model import SmallUNet

from ..small_models import Trunk
from .common import CLASSES, SIDE, Setup, Wrapper, objects, pair


def four_bands(images):
    """Blue, green, red and near infrared."""
    return torch.cat([images.flip(1), images.mean(1, keepdim=True)], 1)


def geo_masks(images, masks):
    return {"image": four_bands(images), "mask": masks}


def geo_boxes(images, masks):
    labels, corners, _ = objects(masks)
    return {
        "image": four_bands(images),
        "bbox_xyxy": [*corners[:, None]],
        "label": [*labels[:, None]],
    }


def geo_instances(images, masks):
    return geo_boxes(images, masks) | {"mask": [*(masks[:, None] > 0).byte()]}


def geo_segmentation():
    from torchgeo.trainers import SemanticSegmentationTask

    options = {"in_channels": 4, "num_classes": CLASSES, "task": "multiclass"}
    return SemanticSegmentationTask("unet", "tu-mobilenetv3_small_050", **options)


def geo_r_cnn(has_masks: bool):
    """The task's own steps, around a smaller network than it would build."""
    from torchgeo import trainers

    class Small(trainers.InstanceSegmentationTask if has_masks else trainers.ObjectDetectionTask):
        def configure_models(self):
            backbone = nn.Sequential(nn.Conv2d(4, 3, 1), Trunk(32))
            backbone.out_channels = 32
            options = {
                "rpn_anchor_generator": detection.rpn.AnchorGenerator(((16,),), ((0.5, 1.0),)),
                "box_roi_pool": MultiScaleRoIAlign(["0"], 3, 2),
                "box_head": detection.faster_rcnn.TwoMLPHead(32 * 9, 64),
                "box_predictor": detection.faster_rcnn.FastRCNNPredictor(64, CLASSES),
                "rpn_pre_nms_top_n_train": 100,
                "rpn_post_nms_top_n_train": 32,
                "rpn_post_nms_top_n_test": 16,
            }
            if has_masks:
                options["mask_roi_pool"] = MultiScaleRoIAlign(["0"], 4, 2)
                options["mask_head"] = detection.mask_rcnn.MaskRCNNHeads(32, [16], 1)
                options["mask_predictor"] = detection.mask_rcnn.MaskRCNNPredictor(16, 16, CLASSES)
            kind = detection.MaskRCNN if has_masks else detection.FasterRCNN
            self.model = kind(backbone, None, SIDE, SIDE, [0.5] * 4, [0.25] * 4, **options)

    return Small(in_channels=4, num_classes=CLASSES)


def monai_unet():
    from monai.losses import DiceCELoss
    from monai.networks.nets import UNet

    criterion = DiceCELoss(to_onehot_y=True, softmax=True)
    model = UNet(2, 3, CLASSES, (8, 16, 32, 32), (2, 2, 2), num_res_units=1)
    return Wrapper(model, lambda model, batch: criterion(model(batch["image"]), batch["label"]))


def monai_batch(images, masks):
    from monai.data import MetaTensor, list_data_collate

    pairs = zip(images, masks[:, None].float(), strict=True)
    return list_data_collate([{"image": MetaTensor(i), "label": MetaTensor(m)} for i, m in pairs])


class DeeplySupervised(nn.Module):
    """Its outputs all have the image's size, and the main one is neither the first nor the last."""

    def __init__(self):
        super().__init__()
        self.unet = SmallUNet(CLASSES)
        self.sides = nn.ModuleList(nn.Conv2d(width, CLASSES, 1) for width in (32, 16))

    def forward(self, features):
        skips, sides = [], []
        for block in self.unet.down:
            skips.append(
                features := block(nn.functional.max_pool2d(features, 2) if skips else features)
            )
        for block, skip in zip(self.unet.up, skips[-2::-1], strict=True):
            sides.append(
                features := block(torch.cat([interpolate(features, skip.shape[2:]), skip], 1))
            )
        coarse, finer = (
            interpolate(head(side), SIDE) for head, side in zip(self.sides, sides, strict=False)
        )
        return coarse, self.unet.head(features), finer


def deep_supervision():
    def loss(model, batch):
        return sum(cross_entropy(logits, batch[1]) for logits in model(batch[0]))

    return Wrapper(DeeplySupervised(), loss)


def rf_detr():
    from rfdetr.config import RFDETRNanoConfig, TrainConfig
    from rfdetr.training.module_model import RFDETRModelModule

    config = RFDETRNanoConfig(
        pretrain_weights=None,
        num_classes=CLASSES - 1,
        resolution=SIDE,
        patch_size=8,
        positional_encoding_size=SIDE // 8,
        out_feature_indexes=[1],
        hidden_dim=64,
        dim_feedforward=128,
        sa_nheads=2,
        ca_nheads=2,
        dec_layers=1,
        group_detr=1,
        num_queries=8,
        num_select=8,
        device="cpu",
    )
    settings = TrainConfig(dataset_dir=".", output_dir=".", multi_scale=False, use_ema=False)
    module = RFDETRModelModule(config, settings, load_encoder_weights=False)
    encoder = module.model.backbone[0].encoder.encoder.encoder
    encoder.layer = encoder.layer[:1]
    return module


def rf_detr_batch(images, masks):
    from rfdetr.utilities.tensors import collate_fn

    labels, _, boxes = objects(masks)
    size = torch.tensor([SIDE, SIDE])
    targets = [
        {"labels": own, "boxes": box, "size": size, "orig_size": size}
        for own, box in zip(labels[:, None], boxes[:, None], strict=True)
    ]
    return collate_fn(list(zip((images - 0.5) / 0.25, targets, strict=True)))


SETUPS = {
    "RF-DETR": Setup(rf_detr, rf_detr_batch, steps=600, rate=1e-3),
    "TorchGeo segmentation": Setup(geo_segmentation, geo_masks, steps=200),
    "TorchGeo detection": Setup(partial(geo_r_cnn, False), geo_boxes, rate=5e-3),
    "TorchGeo instances": Setup(partial(geo_r_cnn, True), geo_instances, rate=5e-3),
    "MONAI UNet": Setup(monai_unet, monai_batch, rate=1e-2),
    "deep supervision": Setup(deep_supervision, pair, steps=250, rate=1e-2),
}
