"""Real architectures, unedited."""

import copy

import pytest
import torch
from timm.utils import reparameterize_model
from torchvision.ops import box_area

import conceptwatch as cw
from benchmarks import zoo
from conceptwatch.relevance.rules import mixing, weighted
from conceptwatch.relevance.rules.derivative import Derivative
from conceptwatch.relevance.rules.proportional import Proportional, positive_split
from tests.networks import assert_near, assert_same


@pytest.mark.parametrize("name", zoo.ZOO)
def test_every_rule_runs_and_one_pass_scores_match_the_heatmaps(name):
    case = zoo.build(name, (96, 128), objects=2)
    before = copy.deepcopy(case.model.state_dict())
    result = case.explain()
    assert len(result.objects) == 2 and len(result.layers) == 3
    for index, found in enumerate(result.objects):
        whole = result.heatmap(index)
        start = found.score if found.box else found.region.sum()
        assert whole.shape == (96, 128) and whole.min() >= 0
        assert 0 < whole.sum() / start < 1.01
        for layer in result.layers:
            concept = result.relevance[layer][index].argmax()
            heatmap = result.heatmap(index, layer, concept)
            expected = float(heatmap[~found.region].sum() / heatmap.sum())
            # A box can cover the whole image, which then has no background.
            expected = pytest.approx(torch.nan if found.region.all() else expected, 0, 1e-4, True)
            assert result.context[layer][index, concept].item() == expected
    for rule in ("gamma", "epsilon", "gradient"):
        heatmap = case.explain(rule=rule, layers=result.layers, signed_concepts=0).heatmap(0)
        assert heatmap.isfinite().all() and heatmap.any()
    torch.testing.assert_close(case.model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", zoo.ZOO)
def test_all_relevance_arrives_that_no_bias_absorbs(name, monkeypatch):
    """The rules are made to leave biases out. A neuron that only its bias fires then keeps all."""

    def backward(step, relevance, original=Proportional.backward):
        is_fed = sum(each.divisor.isfinite() for each in step._splits) > 0
        kept.append(float((relevance * ~is_fed).sum()))
        return original(step, relevance)

    def unpad(step, relevance, original=Derivative.backward):
        parts = original(step, relevance)
        # The flat rule also gives a share to the zeros that a model puts around the image.
        if step.source_shapes == [(1, 3, 96, 128)]:
            kept.append(float(relevance.sum() - parts[0].sum()))
        return parts

    def shares(operands, weights, bias, rule, original=mixing._shares):
        return original(operands, weights, None if bias is None else 0 * bias, rule)

    monkeypatch.setattr(weighted, "positive_split", lambda terms, _=None: positive_split(terms))
    monkeypatch.setattr(mixing, "_shares", shares)
    result = zoo.build(name, (96, 128), objects=2).explain()
    monkeypatch.setattr(Proportional, "backward", backward)
    monkeypatch.setattr(Derivative, "backward", unpad)
    assert len(result.objects) == 2
    for index, found in enumerate(result.objects):
        kept, start = [], found.score if found.box else int(found.region.sum())
        arrived = float(result.heatmap(index).sum())
        assert arrived + sum(kept) == pytest.approx(start, rel=0.01) and arrived > start / 4


@pytest.mark.parametrize(
    "name", ["RetinaNet", "FCOS", "Faster R-CNN", "Mask R-CNN", "SSD300, VGG16"]
)
def test_the_gradient_rule_is_autograds_on_lists_of_images_of_different_sizes(name):
    """So relevance starts at the score of the final box, and comes back through the resizing."""
    model = zoo.build(name, (96, 128)).model
    images = [zoo.picture(61, 150).requires_grad_(), zoo.picture(111, 70).requires_grad_()]
    outputs = [model([image])[0] for image in images]
    # The second box with an area, so that it is not simply the best one that is explained.
    outputs = [{k: out[k][box_area(out["boxes"]) > 1][1:2] for k in out} for out in outputs]
    targets = [{key: out[key].detach() for key in ("boxes", "labels")} for out in outputs]
    task = cw.Detection(min_score=0, min_iou=0.999)
    result = cw.explain(model, images, targets, rule="gradient", task=task, signed_concepts=0)
    assert [found.image for found in result.objects] == [0, 1]
    for index, (image, output) in enumerate(zip(images, outputs, strict=True)):
        score = output["scores"][0]
        assert result.objects[index].score == pytest.approx(score.item(), rel=1e-4)
        [gradient] = torch.autograd.grad(score, image, score.detach())
        assert_near(result.heatmap(index), gradient.sum(0), 1e-3)


@pytest.mark.parametrize("rule", ["zplus", "gamma", "epsilon"])
def test_repvgg_is_the_same_before_and_after_reparameterisation(rule):
    case = zoo.build("UNet, RepVGG-A0", (64, 64))
    model, images = case.model.double(), case.images.double()
    merged = reparameterize_model(model)
    assert len([*merged.parameters()]) < len([*model.parameters()])
    layers = ["encoder.model.stem", "encoder.model.stages_1.2"]
    options = {"layers": layers, "rule": rule, "task": case.task, "signed_concepts": 2}
    assert_same(*(cw.explain(m, images, case.targets, **options) for m in (model, merged)), 1e-4)


def test_a_watched_repvgg_branch_has_relevance_of_its_own():
    block = "encoder.model.stages_0.1"
    result = zoo.build("UNet, RepVGG-A0", (64, 64)).explain(layers=[block, f"{block}.conv_kxk"])
    whole, branch = (relevance.sum() for relevance in result.relevance.values())
    assert 0.05 * whole < branch < 0.95 * whole


@pytest.mark.parametrize("name", ["RetinaNet", "Faster R-CNN"])
def test_a_detector_that_finds_nothing_has_the_same_layers_and_no_objects(name):
    case = zoo.build(name, (64, 64))
    layers = case.explain().layers
    getattr(case.model, "roi_heads", case.model).score_thresh = 0.999
    result = case.explain()
    assert result.objects == [] and result.layers == layers


def test_yolos_box_branch_is_refused_as_a_layer():
    with pytest.raises(cw.SetupError, match="does not lead to the class scores"):
        zoo.build("YOLOv5n", (64, 64)).explain(layers="model.24.cv2.0.0")


def test_a_layer_may_return_hugging_faces_output_class():
    result = zoo.build("DETR", (64, 64)).explain(layers="model.encoder")
    assert result.relevance["model.encoder"].sum() > 0
