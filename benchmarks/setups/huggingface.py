"""Models of Hugging Face's transformers, with the batches of their image processors."""

import lightning
import torch
from torch import nn

from .common import CLASSES, SIDE, Setup, Wrapper, objects

ENCODER = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "patch_size": 8}


def called_with_labels(model, batch):
    return model(**batch).loss


class SegFormerModule(lightning.LightningModule):
    """As in the tutorials, its ``forward`` requires the labels."""

    def __init__(self):
        from transformers import SegformerConfig, SegformerForSemanticSegmentation

        super().__init__()
        sizes = {"hidden_sizes": [8, 16, 32, 32], "num_attention_heads": [1, 1, 2, 2]}
        config = SegformerConfig(
            num_labels=CLASSES, depths=[1] * 4, decoder_hidden_size=32, **sizes
        )
        self.model = SegformerForSemanticSegmentation(config)

    def forward(self, pixel_values, labels):
        output = self.model(pixel_values=pixel_values, labels=labels)
        return output.loss, output.logits

    def training_step(self, batch):
        return self(**batch)[0]

    def validation_step(self, batch):
        self(**batch)


def mask2former():
    from transformers import Mask2FormerConfig, Mask2FormerForUniversalSegmentation, SwinConfig

    stages = [f"stage{number}" for number in range(1, 5)]
    backbone = SwinConfig(
        image_size=SIDE,
        embed_dim=8,
        depths=[1] * 4,
        num_heads=[1] * 4,
        window_size=2,
        out_features=stages,
    )
    widths = dict.fromkeys(["feature_size", "mask_feature_size", "hidden_dim"], 32)
    config = Mask2FormerConfig(
        backbone_config=backbone,
        num_labels=CLASSES,
        encoder_feedforward_dim=64,
        dim_feedforward=64,
        encoder_layers=1,
        decoder_layers=3,
        num_attention_heads=2,
        num_queries=6,
        train_num_points=256,
        **widths,
    )
    return Wrapper(Mask2FormerForUniversalSegmentation(config), called_with_labels)


def rt_detr():
    from transformers import RTDetrConfig, RTDetrForObjectDetection, RTDetrResNetConfig

    backbone = RTDetrResNetConfig(
        embedding_size=16,
        hidden_sizes=[16, 32, 32, 32],
        depths=[1] * 4,
        layer_type="basic",
        out_indices=[2, 3, 4],
    )
    config = RTDetrConfig(
        backbone_config=backbone,
        freeze_backbone_batch_norms=False,
        num_labels=CLASSES,
        encoder_in_channels=[32] * 3,
        decoder_in_channels=[32] * 3,
        decoder_layers=1,
        num_queries=8,
        num_denoising=0,
        **dict.fromkeys(["encoder_hidden_dim", "d_model"], 32),
        **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 64),
        **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    )
    return Wrapper(RTDetrForObjectDetection(config), called_with_labels)


def yolos():
    from transformers import YolosConfig, YolosForObjectDetection

    sizes = {"image_size": [SIDE, SIDE], "intermediate_size": 96, "num_detection_tokens": 2}
    config = YolosConfig(num_labels=CLASSES, initializer_range=0.1, **sizes, **ENCODER)
    return Wrapper(YolosForObjectDetection(config), called_with_labels)


class LinearProbe(nn.Module):
    def __init__(self):
        from transformers import Dinov2Config, Dinov2Model

        super().__init__()
        self.backbone = Dinov2Model(Dinov2Config(image_size=SIDE, mlp_ratio=2, **ENCODER))
        self.head = nn.Linear(ENCODER["hidden_size"], CLASSES)

    def forward(self, pixel_values):
        logits = self.head(self.backbone(pixel_values).last_hidden_state[:, 1:])
        return nn.functional.interpolate(logits.mT.unflatten(2, (8, 8)), SIDE, mode="bilinear")


def dinov2():
    def loss(model, batch):
        return nn.functional.cross_entropy(model(batch["pixel_values"]), batch["labels"])

    return Wrapper(LinearProbe(), loss)


def semantic(images, masks):
    return {"pixel_values": (images - 0.5) / 0.25, "labels": masks}


def planes(images, masks):
    classes = [mask.unique() for mask in masks]
    return {
        "pixel_values": (images - 0.5) / 0.25,
        "pixel_mask": torch.ones_like(masks),
        "mask_labels": [
            (m == k[:, None, None]).float() for m, k in zip(masks, classes, strict=True)
        ],
        "class_labels": classes,
    }


def boxes(images, masks):
    labels, _, centres = objects(masks)
    rows = zip(labels[:, None], centres[:, None], strict=True)
    targets = [{"class_labels": own, "boxes": box} for own, box in rows]
    return {"pixel_values": (images - 0.5) / 0.25, "labels": targets}


SETUPS = {
    "SegFormer": Setup(SegFormerModule, semantic, steps=1000, rate=5e-3),
    "Mask2Former": Setup(mask2former, planes, steps=600),
    "RT-DETR": Setup(rt_detr, boxes, steps=600),
    "YOLOS": Setup(yolos, boxes, steps=2500, rate=2e-3),
    "DINOv2, linear head": Setup(dinov2, semantic, steps=500),
}
