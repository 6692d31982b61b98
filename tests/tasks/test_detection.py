from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F
from torchvision import tv_tensors
from torchvision.ops import box_convert

import conceptwatch as cw
from tests.networks import BrightSpots, Lambda, assert_same, spots

FRAME = torch.tensor([48.0, 32, 48, 32])


def test_each_box_is_explained_on_its_own():
    result = cw.explain(BrightSpots(), *spots(), "cells")
    scores = torch.tensor([4.0, 2, 3]).sigmoid()
    assert [found.label for found in result.objects] == [1, 1, 2]
    assert [found.score for found in result.objects] == pytest.approx(scores.tolist())
    assert result.objects[1].box == (40, 24, 48, 32)
    torch.testing.assert_close(result.relevance["cells"], torch.eye(3)[[1, 1, 2]] * scores[:, None])
    assert result.context["cells"][[0, 1, 2], [1, 1, 2]].tolist() == pytest.approx(
        [1 / 4, 0, 1 / 8]
    )
    expected = torch.zeros(32, 48)
    expected[24:, 40:] = scores[1] / 64
    torch.testing.assert_close(result.heatmap(1), expected)


def normalised(boxes):
    return box_convert(boxes, "xyxy", "cxcywh") / FRAME


def as_tv_tensor(layout):
    def convert(boxes, labels):
        moved = box_convert(boxes, "xyxy", layout)
        tagged = tv_tensors.BoundingBoxes(moved, format=layout, canvas_size=(32, 48))
        return [{"boxes": tagged, "labels": labels}]

    return convert


def padded(boxes, labels):
    return {
        "boxes": F.pad(boxes, (0, 0, 0, 2))[None],
        "labels": F.pad(labels, (0, 2), value=-1)[None],
    }


TARGETS = {
    "integers": lambda b, y: ({"boxes": b.long(), "labels": y.int()},),
    "lists": lambda b, y: [{"boxes": b.tolist(), "labels": y.tolist()}],
    "arrays": lambda b, y: [{"boxes": b.numpy(), "labels": y.numpy()}],
    **{f"tv_tensors {layout}": as_tv_tensor(layout) for layout in ("xyxy", "xywh", "cxcywh")},
    "Hugging Face": lambda b, y: [{"boxes": normalised(b), "class_labels": y}],
    "YOLO rows": lambda b, y: torch.cat([torch.zeros(3, 1), y[:, None], normalised(b)], 1),
    "YOLO dict": lambda b, y: {
        "batch_idx": 0.0 * y,
        "cls": 1.0 * y[:, None],
        "bboxes": normalised(b),
    },
    "dict of lists": lambda b, y: {"boxes": [b], "labels": [y]},
    "padded": padded,
}


@pytest.mark.parametrize("name", TARGETS)
def test_forms_of_targets(name):
    images, [target] = spots()
    result = cw.explain(BrightSpots(), images, TARGETS[name](*target.values()))
    assert_same(result, cw.explain(BrightSpots(), images, [target]))


@pytest.mark.parametrize("layout", ["xyxy", "xywh", "cxcywh"])
@pytest.mark.parametrize("scale", ["", "normalized_"])
def test_a_named_box_format(layout, scale):
    images, [target] = spots()
    boxes = box_convert(target["boxes"], "xyxy", layout) / (FRAME if scale else 1)
    task = cw.Detection(box_format=scale + layout)
    result = cw.explain(BrightSpots(), images, [target | {"boxes": boxes}], task=task)
    assert_same(result, cw.explain(BrightSpots(), images, [target]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda b: {"boxes": b / FRAME}, "look normalised.*box_format="),
        (lambda b: {"boxes": box_convert(b, "xyxy", "xywh")}, "ends before it starts.*'xywh'"),
        (lambda b: {"class_labels": torch.ones(3)}, "look like pixels"),
        (lambda b: {"boxes": b[:2]}, "and 3 labels"),
        (lambda b: {"boxes": b * torch.nan}, "NaN"),
        (lambda b: {"masks": torch.ones(3, 8, 8)}, r"need \(3, 32, 48\)"),
        (
            lambda b: {"boxes": tv_tensors.BoundingBoxes(b, format="xyxy", canvas_size=(64, 96))},
            "same transform as the image",
        ),
    ],
)
def test_ambiguous_or_wrong_targets(change, message):
    images, [target] = spots()
    with pytest.raises(cw.SetupError, match=message):
        cw.explain(BrightSpots(), images, [target | change(target["boxes"])])


def test_instance_masks_define_the_background():
    images, [target] = spots()
    masks = torch.zeros(3, 32, 48, dtype=torch.uint8)
    masks[1, 24:26, 40:] = 255
    result = cw.explain(BrightSpots(), images, [target | {"masks": masks}], "cells")
    # An empty mask says nothing, so the box stands in.
    assert result.context["cells"][[0, 1], 1].tolist() == pytest.approx([1 / 4, 3 / 4])


def test_matching_needs_the_class_and_the_overlap_and_uses_a_box_once():
    images, _ = spots()
    boxes = torch.tensor([[8.0, 0, 16, 7], [8, 0, 16, 8], [40, 24, 43, 32], [24, 8, 32, 16]])
    target = {"boxes": boxes, "labels": torch.tensor([1, 1, 1, 0])}
    [found] = cw.explain(BrightSpots(), images, [target]).objects
    assert found.region.sum() == 64
    crowd = target | {"iscrowd": torch.tensor([0, 1, 0, 0])}
    assert cw.explain(BrightSpots(), images, [crowd]).objects[0].region.sum() == 56
    assert not cw.explain(
        BrightSpots(), images, [target], task=cw.Detection(min_score=0.99)
    ).objects


@pytest.mark.parametrize("rule", ["zplus", "gamma", "gradient"])
def test_images_with_nothing_labelled_or_nothing_found(rule):
    (image,), [target] = spots()
    nothing = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0)}
    images = [torch.zeros(3, 16, 16), image, image]
    result = cw.explain(BrightSpots(), images, [target, nothing, target], rule=rule)
    assert [found.image for found in result.objects] == [2, 2, 2]


def test_a_raw_yolo_grid():
    def forward(x, net):
        scores = net.classify(net.cells(x)).sigmoid().flatten(2)
        rows, columns = torch.meshgrid(torch.arange(4), torch.arange(6), indexing="ij")
        centres = torch.stack([columns, rows]).flatten(1)[None] * 8 + 4.0
        return torch.cat([centres, torch.full_like(centres, 8), scores], 1), None

    result = cw.explain(Lambda(forward, BrightSpots()), *spots(), "parts.0.cells")
    assert_same(result, cw.explain(BrightSpots(), *spots(), "cells"))


class Queries(BrightSpots):
    """One query a cell, as Hugging Face's detectors answer. Boxes refer to the real image."""

    def __init__(self, no_object):
        super().__init__()
        self.config, self.no_object = SimpleNamespace(num_labels=3), no_object

    def forward(self, pixel_values, pixel_mask=None):
        assert pixel_mask.sum() == 32 * 48
        logits = self.classify(self.cells(pixel_values[..., :32, :48])).flatten(2).mT
        rows, columns = torch.meshgrid(torch.arange(4), torch.arange(6), indexing="ij")
        centres = torch.stack([columns, rows], 2).flatten(0, 1) * 8 + 4.0
        boxes = F.pad(centres, (0, 2), value=8) / FRAME
        return {"logits": F.pad(logits, (0, self.no_object)), "pred_boxes": boxes[None]}


@pytest.mark.parametrize("no_object", [0, 1])
def test_padded_pixel_values_with_softmax_or_sigmoid_scores(no_object):
    images, [target] = spots()
    inputs = {
        "pixel_values": F.pad(images, (0, 16, 0, 8)),
        "pixel_mask": F.pad(torch.ones(1, 32, 48), (0, 16, 0, 8)).long(),
    }
    labels = [{"boxes": normalised(target["boxes"]), "class_labels": target["labels"]}]
    result = cw.explain(Queries(no_object), inputs, labels, "cells")
    expected = (
        torch.tensor([4.0, -5, -5, 0]).softmax(0)[0] if no_object else torch.tensor(4.0).sigmoid()
    )
    assert result.objects[0].score == pytest.approx(expected.item())
    assert result.context["cells"][[0, 1, 2], [1, 1, 2]].tolist() == pytest.approx(
        [1 / 4, 0, 1 / 8]
    )
    assert result.heatmap(0).shape == (40, 64)


def test_an_unusual_output_needs_the_users_function():
    def as_rows(x, net):
        [found] = net(x)
        return torch.cat([found["boxes"], found["scores"][:, None], found["labels"][:, None]], 1)

    model = Lambda(as_rows, BrightSpots())
    with pytest.raises(cw.SetupError, match=r"float32\[3, 6\].*output="):
        cw.explain(model, *spots())
    task = cw.Detection(output=lambda r: {"boxes": r[:, :4], "scores": r[:, 4], "labels": r[:, 5]})
    assert_same(cw.explain(model, *spots(), task=task), cw.explain(BrightSpots(), *spots()))


@pytest.mark.parametrize("estimator", ["heatmap", "relevance", "activation"])
def test_masks_follow_resizing_and_padding_inside_the_model(estimator):
    def forward(x, net):
        [found] = net(F.pad(F.interpolate(x, scale_factor=0.5), (0, 16, 0, 24)))
        return [found | {"boxes": found["boxes"] * 2}]

    images, [target] = spots()
    large = F.interpolate(images, scale_factor=2), [target | {"boxes": target["boxes"] * 2}]
    result = cw.explain(
        Lambda(forward, BrightSpots()), *large, "parts.0.cells", estimator=estimator
    )
    assert result.context["parts.0.cells"][2, 2].item() == pytest.approx(1 / 8)
    assert result.heatmap(2)[16:32, 48:64].sum().item() == pytest.approx(result.objects[2].score)


@pytest.mark.parametrize("numbered", [True, False])
def test_yolo_masks_are_the_outlines(numbered):
    planes, owners = torch.zeros(3, 4, 4), torch.tensor([0, 2, 2])
    planes[0, 0, :2], planes[1, 1:3, 1], planes[2, 3, 3] = 1, 1, 1
    merged = torch.stack([planes[0], 0 * planes[0], planes[1] + 2 * planes[2]])
    targets = {"batch_idx": owners, "cls": torch.zeros(3, 1), "bboxes": torch.full((3, 4), 0.5)}
    task = cw.Detection()
    batch = task.parse(
        torch.rand(3, 3, 16, 16), targets | {"masks": merged if numbered else planes}
    )
    found = [
        own.to_tensor() for each in task.annotate(batch, None).annotations for own in each.outlines
    ]
    assert torch.equal(
        torch.stack(found), planes.repeat_interleave(4, 1).repeat_interleave(4, 2) > 0
    )
