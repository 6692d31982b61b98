import math

import numpy as np
import pytest
import torch
from pytorch_grad_cam import EigenCAM, GradCAM, ScoreCAM
from torch import nn
from torch.nn import functional as F
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import box_iou, nms

import conceptwatch as cw
from benchmarks import zoo
from tests.networks import BrightSpots, Lambda, Skips, assert_near, conv, spots


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(3, 16, 4, 4), conv(16, 16, stride=2)

    def forward(self, images):
        fine = self.fine(images)
        return {"fine": fine, "coarse": self.coarse(fine.relu())}


class Tiny(nn.Module):
    """A random detector of two classes, whose boxes move with the image."""

    def __init__(self):
        super().__init__()
        self.pyramid, self.head = Pyramid(), conv(16, 6)
        self.double()

    def forward(self, images):
        found = []
        for cells in self.head(self.pyramid(images)["coarse"]).flatten(2).mT:
            centres = torch.cartesian_prod(torch.arange(3), torch.arange(4)).flip(1) * 8 + 4
            boxes = centres.repeat(1, 2) + cells[:, :4].mul(4).exp() * torch.tensor([-4, -4, 4, 4])
            scores, labels = cells[:, 4:].mul(20).sub(2.5).sigmoid().max(1)
            keep = nms(boxes, scores, 0.5)
            keep = keep[scores[keep] >= 0.05]
            found.append({"boxes": boxes[keep], "scores": scores[keep], "labels": labels[keep]})
        return found


def scaled(plane):
    return (plane - plane.min()) / (plane.max() - plane.min())


@torch.no_grad()
def algorithm_1(detector, image, label=None):
    """Line by line, with every map in memory."""
    height, width = image.shape[1:]
    [original], levels = detector(image[None]), detector.pyramid(image[None]).values()
    up = [
        F.interpolate(a[None, None], (height, width), mode="bilinear")[0, 0]
        for level in levels
        for a in level[0]
    ]
    p = [scaled(u) / scaled(u).sum() for u in up]
    divergence = []
    for c in range(len(up)):
        q = torch.stack(p[:c] + p[c + 1 :]).mean(0)
        divergence.append(float((p[c] * (p[c] / q).log())[p[c] > 0].sum()))
    kept_z, kept_u = [], []
    scores = original["scores"] * (label is None or original["labels"] == label)
    is_signed = min(level.min() for level in levels) < 0
    least = min(0.25, scores.max() / 2) if is_signed else 1e-9
    original = {key: column[scores >= least] for key, column in original.items()}
    for c in np.argsort(divergence)[::-1][: len(up) // 2]:
        [masked], z = detector((scaled(up[c]) * image)[None]), torch.zeros(height, width).double()
        for box, score, own in zip(
            masked["boxes"], masked["scores"], masked["labels"], strict=True
        ):
            overlaps = box_iou(box[None], original["boxes"])[0] * (original["labels"] == own)
            if score < least or overlaps.max() == 0 or label not in (None, own):
                continue
            s = overlaps.max() + abs(original["scores"][overlaps.argmax()] - score)
            left, top, right, bottom = box.tolist()
            for row, column in np.ndindex(height, width):
                y = 2 * (row + 0.5 - top) / (bottom - top) - 1
                x = 2 * (column + 0.5 - left) / (right - left) - 1
                if abs(x) <= 1 and abs(y) <= 1:
                    z[row, column] = max(z[row, column], s * math.exp(-(x * x + y * y) / (2 * 0.7)))
        if z.sum() != 0:
            kept_z.append(z)
            kept_u.append(scaled(up[c]) if is_signed else up[c])
    return scaled((torch.stack(kept_z).softmax(0) * torch.stack(kept_u)).sum(0).relu())


@pytest.mark.parametrize("is_signed", [True, False])
@pytest.mark.parametrize(("seed", "label"), [(0, None), (1, None), (2, None), (2, 0)])
def test_crown_cam_is_algorithm_1(seed, label, is_signed):
    torch.manual_seed(seed)
    detector, images = Tiny(), 3 * torch.randn(1, 3, 24, 32).double()
    if not is_signed:
        detector.pyramid.register_forward_hook(
            lambda _, __, out: {k: v.abs() for k, v in out.items()}
        )
    assert_near(
        cw.cam.crown_cam(detector, images, label=label)[0],
        algorithm_1(detector, images[0], label),
        1e-6,
    )


def test_no_detections_give_an_all_zero_crown_cam_and_no_masked_passes():
    images, detector, passes = 0.2 * spots()[0], BrightSpots(), []
    detector.register_forward_hook(lambda *_: passes.append(1))
    cam = cw.cam.crown_cam(detector, images, "cells", task=cw.Detection())
    assert cam.shape == (1, 32, 48) and not cam.any() and len(passes) == 1


def test_methods_share_their_masked_images():
    detector, images, seen = Tiny(), 3 * torch.randn(1, 3, 24, 32).double(), []
    methods = ["crown_cam", "score_cam", "augmented_score_cam", "eigen_cam", "grad_cam"]
    alone = {name: getattr(cw.cam, name)(detector, images, batch_size=1) for name in methods}
    detector.register_forward_hook(lambda module, args, output: seen.extend(args[0]))
    together = cw.cam.compute(detector, images, methods[:3], "pyramid", task=cw.Detection())
    assert len(seen) == len({image.numpy().tobytes() for image in seen}) == 7 * (1 + 32)
    for name, cam in together.items():
        assert_near(cam, alone[name], 1e-6)
    assert all(cam.min() == 0 and cam.max() == 1 for cam in alone.values())


@pytest.mark.parametrize(
    ("width", "given", "most"), [(512, None, 4), (1024, None, 2), (4096, None, 1), (1024, 3, 3)]
)
def test_fewer_large_images_run_together(width, given, most):
    model, sizes = nn.Sequential(nn.Conv2d(3, 4, 8, 8), conv(4, 2)), []
    model.register_forward_pre_hook(lambda module, args: sizes.append(len(args[0])))
    cw.cam.score_cam(model, torch.rand(1, 3, 64, width), "0", batch_size=given)
    assert max(sizes) == most


def test_eigen_cam_is_pytorch_grad_cams_up_to_the_sign():
    model, images = Skips(), torch.randn(1, 3, 16, 24)
    ours, distances = cw.cam.eigen_cam(model, images, "deep"), []
    for sign in (1, -1):
        with EigenCAM(model, [model.deep]) as reference:
            projection = reference.get_cam_image
            reference.get_cam_image = lambda *a, sign=sign, f=projection: sign * f(*a)
            distances.append(abs(scaled(reference(images, [torch.sum])) - ours.numpy()).max())
    assert min(distances) < 1e-4


@pytest.mark.parametrize(("side", "is_predicted"), [(3, False), (3, True), (6, True)])
def test_eigen_cam_lies_on_the_object_whatever_the_channels_order_or_sign(side, is_predicted):
    images = torch.rand(1, 5, 8, 8)
    images[..., 2 : 2 + side, 2 : 2 + side] += 2
    bar = 1.5 if is_predicted else 9
    model = nn.Sequential(nn.Identity(), Lambda(lambda x: x.mean(1, keepdim=True).abs() - bar))
    first, *others = (
        cw.cam.eigen_cam(model, each, "0") for each in (images, -images, images.flip(1))
    )
    assert first[0, 2:5, 2:5].mean() > 0.5 and not first[0, :2].any()
    for other in others:
        assert_near(other, first, 1e-5)


@pytest.mark.parametrize(
    ("ours", "theirs"), [(cw.cam.score_cam, ScoreCAM), (cw.cam.grad_cam, GradCAM)]
)
def test_segmentation_maps_are_pytorch_grad_cams(ours, theirs):
    model, images = Skips(), torch.randn(1, 3, 16, 24)
    predicted = model(images)[0].argmax(0)
    label = int(predicted.flatten().mode()[0])

    def target(logits):
        rivals = logits[torch.arange(3) != label].logsumexp(0) if theirs is GradCAM else 0
        return (logits[label] - rivals)[predicted == label].mean()

    with theirs(model, [model.up[1]]) as reference:
        expected = reference(images, [target])
    assert_near(ours(model, images, "up.1", label=label), torch.from_numpy(expected), 1e-3)


@pytest.mark.parametrize(
    "method", ["score_cam", "augmented_score_cam", "eigen_cam", "grad_cam", "lrp"]
)
def test_maps_line_up_through_resizing_and_padding(method):
    resize = GeneralizedRCNNTransform(60, 200, [0.1] * 3, [0.5] * 3, size_divisible=128)
    first, last = nn.Conv2d(3, 2, 2, 2, bias=False), nn.Conv2d(2, 1, 1, bias=False)
    first.weight.data.fill_(1), last.weight.data.fill_(1)

    def forward(images, resize, first, relu, last):
        maps = last(relu(first(resize(list(images))[0].tensors))) - 1
        return F.interpolate(maps[..., :30, :45], images.shape[2:])

    model, images = (
        Lambda(forward, resize, first, nn.ReLU(), last).eval(),
        torch.zeros(1, 3, 40, 60),
    )
    images[..., 24:34, 40:52] = 1
    cam = getattr(cw.cam, method)(model, images, "parts.2")
    rows, columns = (cam[0] >= 0.4).nonzero().T.float()
    assert (rows.mean().item(), columns.mean().item()) == pytest.approx((28.5, 45.5), abs=0.75)
    assert cam[0, 26:32, 42:50].min() > 0.2 and 60 < len(rows) < 160


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("RetinaNet", "backbone"),
        ("Faster R-CNN", "backbone"),
        ("YOLOv5n", None),
        ("DETR", None),
        ("SegFormer-B0", None),
    ],
)
def test_real_architectures_with_default_layers(name, layer):
    case = zoo.build(name, (64, 64))
    if name == "Faster R-CNN":
        case.model.rpn._post_nms_top_n["testing"] = 20
    methods = ["score_cam", "eigen_cam", "grad_cam", "lrp"] + ["crown_cam"] * case.task.has_boxes
    found = cw.cam.compute(case.model, case.images, methods, channels=3, task=case.task)
    assert all(
        cam.shape == (1, 64, 64) and (cam.min(), cam.max()) == (0, 1) for cam in found.values()
    ), {method: float(cam.max()) for method, cam in found.items()}
    assert_near(cw.cam.eigen_cam(case.model, case.images, layer), found["eigen_cam"], 1e-5)


def test_images_of_different_sizes_give_a_list_and_one_level_can_be_named():
    image = spots()[0][0]
    cams = cw.cam.crown_cam(BrightSpots(), [image, image[:, :16]], "cells")
    assert [cam.shape for cam in cams] == [(32, 48), (16, 48)]
    detector, images = Tiny(), torch.randn(1, 3, 24, 32).double()
    assert_near(
        *(cw.cam.eigen_cam(detector, images, name) for name in ("pyramid:fine", "pyramid.fine")),
        1e-9,
    )


@pytest.mark.parametrize("name", ["RetinaNet", "SSDlite, MobileNetV3", "Faster R-CNN"])
def test_a_label_that_a_torchvision_detector_lacks_is_an_error(name):
    case = zoo.build(name, (64, 64))
    assert cw.cam.eigen_cam(case.model, case.images, label=zoo.CLASSES - 1).any()
    with pytest.raises(cw.SetupError, match=f"has {zoo.CLASSES} outputs"):
        cw.cam.crown_cam(case.model, case.images, label=zoo.CLASSES)


@pytest.mark.parametrize(
    "squashed", [None, torch.sigmoid, F.hardsigmoid, lambda logits: (logits.tanh() + 1) / 2]
)
@pytest.mark.parametrize(
    ("ours", "theirs"), [(cw.cam.score_cam, ScoreCAM), (cw.cam.grad_cam, GradCAM)]
)
def test_logits_between_0_and_1_are_not_taken_for_probabilities(ours, theirs, squashed):
    model, images = nn.Sequential(conv(3, 6), nn.ReLU(), conv(6, 1)), torch.randn(1, 3, 16, 24)
    with torch.no_grad():
        model[2].weight /= 1.1 * (model(images).max() - model(images).min())
        model[2].bias -= model(images).quantile(0.5) if squashed else model(images).min() - 0.01
    predicted = model(images)[0] > 0
    model.append(Lambda(squashed) if squashed else nn.Identity())
    assert model(images).min() > 0 and model(images).max() < 1
    with theirs(model, [model[1]]) as reference:
        read = torch.logit if squashed and theirs is ScoreCAM else torch.clone
        expected = reference(images, [lambda scores: read(scores[predicted]).mean()])
    assert_near(ours(model, images, "1"), torch.from_numpy(expected), 1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: cw.cam.crown_cam(Skips(), x), "needs a detector"),
        (lambda x: cw.cam.score_cam(Skips(), x, label=7), "has 3 outputs"),
        (lambda x: cw.cam.compute(Skips(), x, "grad_cam", label="boat"), "a class index"),
        (lambda x: cw.cam.crown_cam(Tiny(), x, label=-1), "a class index"),
        (lambda x: cw.cam.score_cam(Skips(), x, channels=0), "at least 1"),
        (lambda x: cw.cam.score_cam(Skips(), x * torch.nan), "NaN or infinite"),
        (lambda x: cw.cam.compute(Skips(), x, ["best"]), "must be some of"),
        (lambda x: cw.cam.eigen_cam(Skips(), x[0]), r"pass image\[None\]"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(cw.SetupError, match=message):
        call(torch.rand(1, 3, 16, 16))


def test_a_level_of_large_negative_values_does_not_blank_score_cam():
    model = Lambda(lambda x, a, b, c: c(a(x) + 0 * b(x)), conv(3, 4), conv(3, 4), conv(4, 2))
    model.parts[1].bias = nn.Parameter(torch.full((4,), -99.0))
    images = torch.randn(1, 3, 16, 24)
    both, first = (cw.cam.score_cam(model, images, name) for name in ("parts.[01]", "parts.0"))
    assert first.max() == 1
    assert_near(both, first, 1e-4)


def test_activated_levels_keep_their_scale_in_score_cam():
    """A level with next to nothing in it must not be blown up."""
    strong, faint = (nn.Sequential(conv(3, 4), nn.SiLU()) for _ in range(2))
    strong[0].weight.data *= 20
    faint[0].weight.data *= 1e-4
    faint[0].bias = None
    model = Lambda(lambda x, a, b, c: c(a(x) + b(x)) / 100, strong, faint, conv(4, 2))
    images = torch.randn(1, 3, 16, 24)
    both, first = (cw.cam.score_cam(model, images, name) for name in ("parts.[01]", "parts.0"))
    assert_near(both, first, 1e-3)
