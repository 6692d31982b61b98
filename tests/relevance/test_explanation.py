import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import conceptwatch as cw
from conceptwatch.relevance import graph, splitting
from tests.networks import Lambda, Skips, assert_near, assert_same, block, conv, plain, stripes


def test_a_heatmap_holds_nothing_that_went_around_its_layer():
    def forward(x, first, branch, head):
        x = first(x)
        return head(x + branch(x.flip(-1)))

    parts = [nn.Conv2d(n, m, 1, bias=False) for n, m in ((3, 4), (4, 4), (4, 2))]
    for part in parts:
        nn.init.uniform_(part.weight, 0.1, 1)
    parts[2].weight.data[1] *= 2
    roi = (torch.arange(8) < 4).expand(4, 8)
    result = cw.explain(
        Lambda(forward, *parts),
        torch.rand(1, 3, 4, 8),
        roi[None].long(),
        "parts.1",
        task=cw.Segmentation(roi=roi),
    )
    heatmap = result.heatmap(0, "parts.1", 2)
    assert heatmap[:, :4].sum() == 0 < heatmap[:, 4:].min()
    assert result.heatmap(0)[:, :4].min() > 0
    assert result.context["parts.1"].tolist() == [[1.0] * 4]


def test_a_module_used_twice_is_the_same_as_two_copies():
    def forward(x, first, relu, pool, head, relu_again, pool_again, head_again):
        fine = pool(relu(first(x)))
        coarse = head_again(pool_again(relu_again(fine - 0.1)))
        return head(fine) + F.interpolate(coarse, scale_factor=2)

    first, shared = conv(3, 6), [nn.ReLU(), nn.MaxPool2d(2), nn.Sequential(block(6, 5), conv(5, 3))]
    batch = stripes()
    once = Lambda(forward, first, *shared, *shared)
    twice = Lambda(forward, first, *shared, *copy.deepcopy(shared))
    result = cw.explain(once, *batch, ["parts.0", "parts.1"])
    assert result.layers == ["parts.0", "parts.1#1", "parts.1#2"]
    assert_same(result, cw.explain(twice, *batch, ["parts.0", "parts.1", "parts.4"]))
    assert cw.explain(once, *batch, "parts.1#2").layers == ["parts.1#2"]

    together = cw.explain(once, *batch, "parts.3.0").relevance["parts.3.0"]
    apart = cw.explain(twice, *batch, ["parts.3.0", "parts.6.0"]).relevance
    assert_near(together, sum(apart.values()), 1e-5)


@pytest.mark.parametrize("rule", ["zplus", "gamma", "gradient"])
@pytest.mark.parametrize("estimator", ["heatmap", "activation"])
def test_writing_in_place_changes_nothing(rule, estimator):
    model, batch = Skips(), stripes()
    in_place = copy.deepcopy(model)
    in_place.add = torch.Tensor.add_
    for module in in_place.modules():
        module.inplace = True
    options = {"layers": ["first.1", "branch.2", "deep.0"], "rule": rule, "estimator": estimator}
    assert_same(cw.explain(in_place, *batch, **options), cw.explain(model, *batch, **options))


def test_the_choice_of_layers_does_not_change_the_explanation():
    model, batch = Skips(), stripes()
    few, every = cw.explain(model, *batch, "deep.0"), cw.explain(model, *batch, "*")
    assert_near(every.relevance["deep.0"], few.relevance["deep.0"], 1e-5)
    assert_near(every.heatmap(0), few.heatmap(0), 1e-5)


def test_objects_one_at_a_time_give_the_same_as_together(monkeypatch):
    model, batch = Skips(), stripes()
    together = cw.explain(model, *batch)
    monkeypatch.setattr(graph, "values_at_once", lambda device: 1)
    assert_same(cw.explain(model, *batch), together)


@pytest.mark.parametrize("estimator", ["relevance", "activation"])
def test_latent_estimators_by_hand(estimator):
    model = nn.Sequential(
        nn.Conv2d(1, 1, 2, 2, bias=False), nn.ReLU(), nn.Conv2d(1, 1, 1, bias=False)
    )
    nn.init.constant_(model[0].weight, 0.25)
    nn.init.ones_(model[2].weight)
    image = torch.tensor([1.0, 1, 3, 3, -2, -2]).expand(1, 1, 2, 6)
    mask = torch.tensor([0, 0, 0, 1, 1, 1]).expand(1, 2, 6)
    upsampled = nn.Sequential(model, nn.Upsample(scale_factor=2))
    result = cw.explain(upsampled, image, mask, "0.0", estimator=estimator)
    # The three cells are background, half background and object. Only the first two are active.
    expected = {"activation": (1 + 3 / 2) / 4, "relevance": (4 + 4 / 2) / 8}[estimator]
    assert result.context["0.0"].item() == pytest.approx(expected)


def test_signed_rules_score_only_their_top_concepts():
    result = cw.explain(plain(), *stripes(), "2.0", "epsilon", signed_concepts=3)
    top = result.relevance["2.0"][0].topk(3).indices
    scored = ~result.context["2.0"][0].isnan()
    assert scored.nonzero().flatten().tolist() == sorted(top.tolist())
    assert result.heatmap(0, "2.0", top[0]).min() < 0
    assert ((result.context["2.0"][0, top] >= 0) & (result.context["2.0"][0, top] <= 1)).all()


@pytest.mark.parametrize("rule", ["zplus", "gamma", "epsilon", "gradient"])
@pytest.mark.parametrize("scale", [0.0, 1e-30, 1e15])
def test_extreme_images_give_finite_maps(rule, scale):
    model = nn.Sequential(conv(3, 6, bias=False), nn.ReLU(), conv(6, 6, bias=False), conv(6, 3))
    model[0].weight.data[0] = 0
    images, masks = stripes()
    result = cw.explain(model, images * scale, masks, "1", rule)
    assert result.relevance["1"].isfinite().all() and result.heatmap(0).isfinite().all()
    assert result.context["1"][:, 0].isnan().all()
    assert not result.heatmap(0, "1", 0).any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_computed_in_float32(dtype):
    model, (images, masks) = Skips().to(dtype), stripes()
    images = images.to(dtype)
    with torch.autocast("cpu", dtype):
        result = cw.explain(model, images, masks)
    assert_same(result, cw.explain(copy.deepcopy(model).float(), images.float(), masks))
    assert model.head.weight.dtype == dtype


def test_autocast_inside_the_model_is_computed_in_float32():
    model, batch = Skips(), stripes()
    mixed = Lambda(torch.autocast("cpu", torch.bfloat16)(lambda x, net: net(x)), model)
    assert_same(cw.explain(mixed, *batch), cw.explain(model, *batch))


@pytest.mark.parametrize("rule", ["zplus", "gradient"])
def test_inference_mode_and_channels_last_change_nothing(rule):
    model, (images, masks) = Skips(), stripes()
    expected = cw.explain(model, images, masks, rule=rule)
    with torch.inference_mode():
        moved = copy.deepcopy(model).to(memory_format=torch.channels_last)
        images = images.clone(memory_format=torch.channels_last)
        assert_same(cw.explain(moved, images, masks.clone(), rule=rule), expected, 1e-4)


def test_the_model_the_batch_and_the_random_state_are_left_as_they_were():
    class Restless(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            return F.dropout(x.mul_(2), 0.1, training=True)

    model = nn.Sequential(Restless(), Skips()).train()
    model[1].first.eval()
    images, masks = stripes()

    def state():
        flags = [
            (m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()
        ]
        return copy.deepcopy([model.state_dict(), images, torch.get_rng_state(), flags])

    before = state()
    cw.explain(model, images, masks)
    with pytest.raises(cw.SetupError, match="The model failed on the images"):
        cw.explain(model, images[:, :2], masks)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


@pytest.mark.parametrize("rule", ["zplus", "epsilon", "gradient"])
def test_later_training_does_not_change_a_result(rule):
    model, batch = Skips(), stripes()
    expected = cw.explain(model, *batch, rule=rule).heatmap(0)
    result = cw.explain(model, *batch, "up.0", rule=rule, estimator="activation")
    for tensor in (*model.state_dict().values(), batch[0]):
        tensor.zero_()
    assert_near(result.heatmap(0), expected, 1e-4)


def test_a_result_is_freed_without_the_garbage_collector():
    model, batch = Skips(), stripes()
    cw.explain(model, *batch)
    outputs = []
    model.up.register_forward_hook(
        lambda m, i, out: outputs.append(weakref.ref(out.untyped_storage()))
    )
    gc.disable()
    try:
        cw.explain(model, *batch)
        assert outputs and not any(output() is not None for output in outputs)
    finally:
        gc.enable()


def test_a_compiled_model():
    model, batch = Skips(), stripes()
    assert_same(
        cw.explain(torch.compile(model, backend="eager"), *batch), cw.explain(model, *batch)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rule": "lrp"}, "Unknown rule 'lrp'"),
        ({"estimator": "cam"}, "Unknown estimator"),
        ({"rule": "gamma", "composite": object()}, "not both"),
        ({"composite": "EpsilonPlus"}, "must be a zennit Composite"),
        ({"task": cw.Segmentation}, r"task must be cw.Segmentation\(...\)"),
    ],
)
def test_wrong_arguments(options, message):
    with pytest.raises(cw.SetupError, match=message):
        cw.explain(plain(), *stripes(), **options)


def test_wrong_heatmap_requests():
    model = Lambda(lambda x, a, b: a(x) + b(x), plain(), plain())
    result = cw.explain(model, *stripes(), ["parts.0.2", "parts.1.2"])
    with pytest.raises(cw.SetupError, match="numbers 0 to 11, not 12"):
        result.heatmap(0, "parts.0.2", 12)
    with pytest.raises(cw.SetupError, match="was not explained"):
        result.heatmap(0, "parts.0.0", 0)
    with pytest.raises(cw.SetupError, match="needs its layer"):
        result.heatmap(0, concept=0)
    with pytest.raises(cw.SetupError, match="No path leads through both"):
        result.heatmap(0, conditions={"parts.0.2": 0, "parts.1.2": 0})
    with pytest.raises(IndexError, match="no object 99"):
        result.heatmap(99)


def test_nan_weights_are_an_error_and_not_a_number():
    model = plain()
    model[5].weight.data[0] = torch.nan
    with pytest.raises(cw.SetupError, match="image 0 are NaN"):
        cw.explain(model, *stripes())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("rule", ["zplus", "gamma", "gradient"])
def test_a_gpu_gives_what_the_cpu_gives(rule):
    model, (images, masks) = Skips(), stripes()
    expected = cw.explain(model, images, masks, rule=rule)
    result = cw.explain(model.cuda(), images.cuda(), masks.cuda(), rule=rule)
    for layer in result.layers:
        assert_near(result.context[layer].cpu(), expected.context[layer], 1e-3)
    assert_near(result.heatmap(0).cpu(), expected.heatmap(0), 1e-3)


@pytest.mark.parametrize("rule", ["zplus", "epsilon"])
def test_a_model_may_reuse_its_output(rule, monkeypatch):
    net, given, output = plain(), stripes(2), torch.zeros(1, 3, 16, 24)
    reusing = Lambda(lambda images, net: output.copy_(net(images)), net)
    # It takes one image at a time, so the reference must too, or ε would magnify their rounding.
    monkeypatch.setattr(splitting, "recorded_pixels", lambda device: 0)
    assert_same(cw.explain(reusing, *given, rule=rule), cw.explain(net, *given, rule=rule))
