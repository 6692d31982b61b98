"""Ordinary variants of a model or of its input give the same results."""

import pytest
import torch
from torch import nn

import conceptwatch as cw
from tests.networks import Lambda, assert_near, conv


@pytest.fixture
def net():
    return nn.Sequential(conv(3, 8), nn.BatchNorm2d(8), nn.ReLU(), conv(8, 3)).eval()


@pytest.mark.parametrize("is_callers_too", [False, True])
def test_a_models_own_autocast_is_explained_in_float32(net, is_callers_too):
    def forward(images, net):
        with torch.autocast("cpu"):
            return net(images).float()

    images, masks = torch.rand(5, 3, 16, 24), torch.randint(3, (5, 16, 24))
    model, sizes = Lambda(forward, net), []
    expected = cw.explain(net, images, masks, "2"), cw.cam.eigen_cam(net, images, "2")
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    with torch.autocast("cpu", enabled=is_callers_too):
        before = model(images)
        found = cw.explain(model, images, masks, "parts.0.2")
        assert sizes == [5, 5, 1] and torch.equal(model(images), before)
        assert_near(cw.cam.eigen_cam(model, images, "parts.0.2"), expected[1], 1e-5)
    assert_near(found.relevance["parts.0.2"], expected[0].relevance["2"], 1e-5)


def test_a_list_of_images_for_a_model_that_takes_a_tensor(net):
    images = [torch.rand(3, 16, 24), torch.rand(3, 12, 20)]
    masks = [torch.randint(3, image.shape[1:]) for image in images]
    alone = [cw.explain(net, i[None], m[None], "2") for i, m in zip(images, masks, strict=True)]
    together = cw.explain(net, images, masks, "2")
    assert_near(together.context["2"], torch.cat([each.context["2"] for each in alone]), 1e-5)
    for task in (None, cw.Segmentation()):
        cams = cw.cam.score_cam(net, images, "2", task=task)
        assert_near(cams[1], cw.cam.score_cam(net, images[1][None], "2")[0], 1e-5)


def test_the_error_of_a_model_that_takes_a_list_is_not_hidden_by_the_try_with_a_tensor():
    class Broken(nn.Conv2d):
        def forward(self, images):
            if not isinstance(images, list):
                raise ValueError("wants a list")
            return self.misspelt(images)

    with pytest.raises(cw.SetupError, match=r"misspelt.*as one tensor.*wants a list"):
        cw.explain(Broken(3, 3, 1), [torch.rand(3, 8, 8)], [torch.ones(8, 8, dtype=torch.long)])
