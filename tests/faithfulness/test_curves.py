from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import conceptwatch as cw
from benchmarks import zoo
from conceptwatch.faithfulness.sampling import Curve, sampled_curves
from conceptwatch.functional.faithfulness import curve_area
from tests.networks import BrightSpots, Lambda, Skips, assert_near, conv, spots, stripes

RANKINGS = ["zplus", "gamma", "epsilon", "gradient", "max_activation", "mean_activation"]


@torch.no_grad()
def with_zeros(model, layer, channels, read):
    """The naive way: a hook that zeroes channels, and one whole forward pass."""
    with model.get_submodule(layer).register_forward_hook(
        lambda module, args, output: output.index_fill(1, channels, 0)
    ):
        return read()


def naive_curves(model, layer, attribution, read, counts=None):
    order = attribution.argsort(descending=True, stable=True)
    counts = range(len(order) + 1) if counts is None else counts
    return (
        torch.stack([with_zeros(model, layer, order[:count], read) for count in counts]),
        torch.stack([with_zeros(model, layer, order[count:], read) for count in counts]),
    )


def assert_equals_the_naive_loop(model, layer, ranking="zplus"):
    images, masks = stripes(1)
    result = cw.flip_curves(model, images, masks, layer, ranking, steps=None)
    predicted = model(images).argmax(1)[0]
    assert result.objects
    for row, found in enumerate(result.objects):
        region = predicted == found.label
        read = partial(
            lambda label, region: model(images)[0, label][region].mean(), found.label, region
        )
        flipping, insertion = naive_curves(model, layer, result.attribution[layer][row], read)
        assert_near(result.flipping[layer][row], flipping, 1e-4)
        assert_near(result.insertion[layer][row], insertion, 1e-4)


@pytest.mark.parametrize("layer", ["first.0", "branch.0.1", "deep"])
@pytest.mark.parametrize("ranking", RANKINGS)
def test_a_skip_connected_network_gives_the_naive_loops_curves(layer, ranking):
    assert_equals_the_naive_loop(Skips(), layer, ranking)


def overwritten(x):
    x = x.clone()
    x[:, :2] = x[:, 2:4] * 2
    return x.relu_()


def unpooled(x):
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: torch.where(x > 0, x, 0.1 * x),
        lambda x: x * (x > 0).float(),
        lambda x: x * x.max(1, keepdim=True)[0].sigmoid(),
        lambda x: x.permute(0, 2, 3, 1).softmax(3).permute(0, 3, 1, 2).flip(1),
        lambda x: F.instance_norm(x + x.roll(1, 1)),
        lambda x: F.group_norm(x, 2),
        overwritten,
        unpooled,
    ],
)
def test_masks_and_statistics_inside_the_network_follow_the_flip(operation):
    model = nn.Sequential(conv(3, 6), conv(6, 6), Lambda(operation), conv(6, 3))
    assert_equals_the_naive_loop(model, "0", "gradient")


def test_a_module_that_runs_twice_is_flipped_in_both_calls():
    model = Lambda(
        lambda x, first, shared, last: last(shared(shared(first(x)).relu())),
        conv(3, 4),
        conv(4, 4),
        conv(4, 3),
    )
    assert_equals_the_naive_loop(model, "parts.1")


def test_a_hand_built_network_has_the_known_curve():
    """The logit is 1 + 4 + 2 + 3, and each channel is one of the terms."""
    model = nn.Sequential(nn.Conv2d(1, 4, 1, bias=False), nn.Conv2d(4, 1, 1, bias=False))
    model[0].weight.data[:, 0, 0, 0] = torch.tensor([1.0, 4, 2, 3])
    model[1].weight.data.fill_(1)
    batch = torch.ones(1, 1, 2, 2), torch.ones(1, 2, 2)
    for network in (model, nn.Sequential(*model, nn.Sigmoid())):
        result = cw.flip_curves(network, *batch, "0")
        assert result.flipping["0"].tolist() == [[10, 6, 3, 1, 0]]
        assert result.insertion["0"].tolist() == [[0, 4, 7, 9, 10]]
    assert cw.functional.concept_faithfulness(result.flipping["0"])["area"] == 6.25


def test_a_box_is_followed_after_the_detector_has_dropped_it():
    model, (images, targets) = BrightSpots(), spots()
    result = cw.flip_curves(model, images, targets, "cells")
    expected = torch.tensor([[4.0, -5, -5, -5], [2, -5, -5, -5], [3, -5, -5, -5]])
    assert_near(result.flipping["cells"], expected, 1e-5)
    assert (
        1 not in with_zeros(model, "cells", torch.tensor([1]), lambda: model(images))[0]["labels"]
    )


@pytest.mark.parametrize(
    ("name", "layer", "head"),
    [
        ("RetinaNet", "backbone.body.layer4.2.bn2", "head.classification_head"),
        ("FCOS", "head.classification_head.conv.9", "head.classification_head"),
        ("Faster R-CNN", "backbone.body.layer4.2.bn2", "roi_heads.box_predictor.cls_score"),
        ("YOLOv5n", "model.4.cv3.bn", "model.24"),
    ],
)
def test_detectors_give_the_naive_loops_curves(name, layer, head):
    case = zoo.build(name, (64, 64))
    model, seen, proposals = case.model, [], []
    if name == "Faster R-CNN":
        model.rpn._post_nms_top_n["testing"] = 20
        case = zoo.detector(lambda size: model, (64, 64), 1)

        def first_proposals(module, args, output):
            proposals.append(output)
            return proposals[0]

        model.rpn.register_forward_hook(first_proposals)

    def logits():
        hook = model.get_submodule(head).register_forward_hook(lambda m, a, out: seen.append(out))
        with hook:
            case.forward()
        return (seen[-1][1]["scores"] if name == "YOLOv5n" else seen[-1]).flatten()

    result = cw.flip_curves(model, case.images, case.targets, layer, task=case.task, steps=1)
    proposals.clear()
    curve = result.flipping[layer][0]
    place = (logits() - curve[0]).abs().argmin()
    counts = [0, round((len(curve) - 1) * 0.5**1.5), len(curve) - 1]
    flipping, insertion = naive_curves(
        model, layer, result.attribution[layer][0], lambda: logits()[place], counts
    )
    assert abs(flipping[0] - flipping[1]) > 1e-3
    assert_near(curve[counts], flipping, 1e-4)
    assert_near(result.insertion[layer][0, counts], insertion, 1e-4)


def test_default_layers_are_taken_after_their_batch_norm():
    batch = stripes(1)
    flipped = cw.flip_curves(Skips(), *batch, steps=1).flipping
    assert [name[:-1] + "0" for name in flipped if name.endswith(".1")]
    assert all(isinstance(Skips().get_submodule(name), nn.BatchNorm2d) for name in flipped)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("signed", [False, True])
def test_sixteen_steps_find_the_area_of_a_steep_curve(seed, signed):
    torch.manual_seed(seed)
    terms, calls = torch.randn(256) ** 3 + 0.3 if signed else torch.randn(256) ** 4, []

    def logits(owners, kept):
        calls.append(len(kept))
        return kept.float() @ terms

    sampled = sampled_curves(logits, [Curve(0, terms, False)], [float(terms.sum())], 16)
    exact = terms.sum() - F.pad(terms.sort(descending=True)[0].cumsum(0), (1, 0))
    assert sum(calls) == 17 and len(calls) <= 5
    assert_near(curve_area(sampled, "flipping"), curve_area(exact[None], "flipping"), 0.02)


def test_no_objects_give_no_rows():
    images, targets = spots()
    result = cw.flip_curves(BrightSpots(), 0 * images, targets, "cells")
    assert result.flipping["cells"].shape == (0, 4) and result.attribution["cells"].shape == (0, 3)


@pytest.mark.parametrize("options", [{"ranking": "best"}, {"steps": 0}])
def test_wrong_arguments(options):
    with pytest.raises(cw.SetupError, match=next(iter(options))):
        cw.flip_curves(Skips(), *stripes(), **options)
