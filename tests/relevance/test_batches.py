"""A batch gives what its images give one by one, however the model lays them out."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.ops import DeformConv2d

import conceptwatch as cw
from benchmarks import thin_models, zoo
from tests.networks import Lambda, Skips, assert_near, assert_same, block, conv


def two_dates(x, encoder, head):
    before, after = encoder(torch.cat([x, x.flip(1)])).chunk(2)
    return head(torch.cat([before, after], 1))


def sequence_first(x, encoder, linear, head):
    tokens = linear(encoder(x).flatten(2).permute(2, 0, 1)).relu()
    return head(tokens.permute(1, 2, 0).unflatten(2, x.shape[2:]))


def written_in_place(x, encoder, head):
    features = encoder(x)
    halved = features[:, :2] / 2
    features[:, 1:3] += 1
    return head(torch.cat([features, halved], 1))


def mixes_images(x, encoder, head):
    return head(encoder(x - x.mean(0, keepdim=True) / 2))


MODELS = {
    "UNet": lambda: (Skips(), "deep"),
    "two dates": lambda: (Lambda(two_dates, block(3, 5), conv(10, 3)), "parts.0"),
    "sequence first": lambda: (
        Lambda(sequence_first, block(3, 5), nn.Linear(5, 4), conv(4, 3)),
        "parts.1",
    ),
    "in place": lambda: (Lambda(written_in_place, block(3, 5), conv(7, 3)), "parts.0.0"),
    "images that affect each other": lambda: (
        Lambda(mixes_images, block(3, 5), conv(5, 3)),
        "parts.0",
    ),
}


def assert_batch_is_its_images(case, layer, rule):
    def results(part):
        given = case.model, case.images[part], case.targets[part], layer
        explained = cw.explain(*given, rule=rule, task=case.task)
        curves = cw.flip_curves(*given, task=case.task, steps=None)
        heatmaps = torch.stack([explained.heatmap(n) for n in range(len(explained.objects))])
        scores = explained.relevance[layer], explained.context[layer]
        return *scores, heatmaps, *curves.flipping.values()

    alone = [results(slice(n, n + 1)) for n in range(len(case.images))]
    for actual, expected in zip(results(slice(None)), zip(*alone, strict=True), strict=True):
        assert_near(actual, torch.cat(expected), 1e-3)


@pytest.mark.parametrize("rule", ["zplus", "gradient"])
@pytest.mark.parametrize("name", MODELS)
def test_segmenters(name, rule):
    model, layer = MODELS[name]()
    assert_batch_is_its_images(zoo.labelled(model.eval(), (12, 16), 4, 3), layer, rule)


@pytest.mark.parametrize(
    ("name", "layer"),
    [("RetinaNet", "backbone.body.layer2"), ("SegFormer", "decode_head.activation")],
)
def test_a_detector_and_a_transformer(name, layer):
    assert_batch_is_its_images(thin_models.build(name, 3), layer, "zplus")


@pytest.mark.parametrize("rule", ["zplus", "epsilon", "gradient"])
def test_a_deformable_convolution_without_offsets_is_a_plain_one(rule):
    first, usual, last, deformable = (
        block(3, 4),
        conv(4, 5),
        conv(5, 3),
        DeformConv2d(4, 5, 3, 1, 1),
    )
    deformable.load_state_dict(usual.state_dict())

    def model(middle, *more):
        return Lambda(lambda x, a, b, c: c(b(a(x), *more).relu()), first, middle, last).double()

    images = torch.randn(1, 3, 8, 8).double()
    masks = model(usual)(images).argmax(1)
    models = model(deformable, torch.zeros(1, 18, 8, 8).double()), model(usual)
    assert_same(*(cw.explain(each, images, masks, "parts.0", rule) for each in models), 1e-4)


@pytest.mark.parametrize("rule", ["zplus", "gradient"])
def test_a_backbone_in_inference_mode_is_explained_like_any_other(rule):
    parts, images = (block(3, 4), conv(4, 3)), torch.randn(2, 3, 8, 8)
    frozen = Lambda(lambda x, a, b: b(torch.inference_mode()(a)(x).clone()), *parts).eval()
    usual = Lambda(lambda x, a, b: b(a(x)), *parts).eval()
    masks = usual(images).argmax(1)
    assert_same(*(cw.explain(each, images, masks, "parts.0", rule) for each in (frozen, usual)))


def test_attention_over_constant_values_passes_relevance_to_the_image():
    def forward(x, encoder, values, head):
        queries = encoder(x).flatten(2).mT
        mixed = (queries @ values.weight.T).softmax(2) @ values.weight
        return head(mixed.mT.unflatten(2, x.shape[2:]))

    model = Lambda(forward, block(3, 4), nn.Embedding(6, 4), conv(4, 3, bias=False)).eval()
    images = torch.randn(1, 3, 8, 8)
    assert cw.explain(model, images, model(images).argmax(1), "parts.0").heatmap(0).any()


def test_deep_supervision_explains_the_deepest_head():
    def heads(x, first, second, side, main):
        features = first(x)
        return side(features), main(second(features)), F.relu(side(features))

    parts, images = (block(3, 4), block(4, 4), conv(4, 3), conv(4, 3)), torch.randn(2, 3, 8, 8)
    models = Lambda(heads, *parts).eval(), Lambda(lambda *given: heads(*given)[1], *parts).eval()
    masks = models[1](images).argmax(1)
    assert_same(*(cw.explain(each, images, masks, "parts.0") for each in models))


def test_with_no_background_the_context_score_is_nan():
    model = nn.Sequential(block(3, 4), conv(4, 2)).eval()
    model[1].bias.data[1] = 50
    found = cw.explain(model, torch.rand(1, 3, 8, 8), torch.ones(1, 8, 8, dtype=torch.long), "0")
    assert len(found.objects) == 1 and found.context["0"].isnan().all()
