"""A layer gives the same map whether its channels come first or last, or it has tokens."""

import pytest
import torch
from torch import nn
from torchvision.ops import Permute

import conceptwatch as cw
from tests.networks import Lambda, assert_near, conv

LAYOUTS = {
    "channels last": (lambda x: x.permute(0, 2, 3, 1), lambda x: x.permute(0, 3, 1, 2)),
    "tokens": (lambda x: x.flatten(2).mT, lambda x: x.mT.unflatten(2, (4, 6))),
    "tokens by columns": (lambda x: x.mT.flatten(2).mT, lambda x: x.mT.unflatten(2, (6, 4)).mT),
    "a class token": (
        lambda x: torch.cat([torch.ones(len(x), 1, 6), x.flatten(2).mT], 1),
        lambda x: x[:, 1:].mT.unflatten(2, (4, 6)),
    ),
}


@pytest.mark.parametrize("layers", ["parts.1", None])
@pytest.mark.parametrize("method", ["eigen_cam", "score_cam", "grad_cam"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_is_the_map_of_the_same_convolution(layout, method, layers):
    (there, back), images = LAYOUTS[layout], torch.randn(2, 3, 16, 24)
    patches, linear, same, head = nn.Conv2d(3, 6, 4, 4), nn.Linear(6, 6), conv(6, 6, 1), conv(6, 3)
    same.weight.data, same.bias.data = linear.weight.data[..., None, None], linear.bias.data
    model = Lambda(
        lambda x, a, b, c: c(back(b(there(a(x))))), patches, nn.Sequential(linear, nn.ReLU()), head
    )
    plain = nn.Sequential(patches, nn.Sequential(same, nn.ReLU()), head)
    label, cam = int(plain(images).argmax(1).flatten().mode()[0]), getattr(cw.cam, method)
    assert_near(cam(model, images, layers, label=label), cam(plain, images, "1", label=label), 1e-4)


def test_grad_cam_ignores_what_is_added_to_all_logits():
    body, head, shift, images = conv(3, 6), conv(6, 3), conv(6, 1), torch.randn(1, 3, 16, 24)

    def cam(scale):
        model = Lambda(lambda x, a, b, c: b(y := a(x)) + scale * c(y), body, head, shift)
        return cw.cam.grad_cam(model, images, "parts.0", label=1)

    assert_near(cam(9), cam(0), 1e-4)


def test_the_background_of_one_output_has_no_map():
    with pytest.raises(cw.SetupError, match="Pass label=1"):
        cw.cam.grad_cam(nn.Sequential(conv(3, 4), conv(4, 1)), torch.rand(1, 3, 8, 8), label=0)


@pytest.mark.parametrize("method", ["eigen_cam", "score_cam"])
@pytest.mark.parametrize("last", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1)], ids=repr)
def test_hooks_give_the_maps_of_a_record(method, last):
    model = nn.Sequential(conv(3, 6), nn.ReLU(inplace=True), conv(6, 3), last)
    images = torch.randn(5, 3, 16, 24)
    # Grad-CAM needs a record, which the other method then shares.
    recorded = cw.cam.compute(model, images, [method, "grad_cam"], "0")[method]
    assert_near(cw.cam.compute(model, images, method, "0")[method], recorded, 1e-5)


def test_a_convolutional_network_is_not_recorded_for_maps_without_a_backward_pass(monkeypatch):
    monkeypatch.delattr("conceptwatch.relevance.recording.Recorder")
    model = nn.Sequential(conv(3, 6), nn.ReLU(), conv(6, 3))
    maps = cw.cam.score_cam(model, torch.randn(2, 3, 16, 24), "1", task=cw.Segmentation())
    assert maps.amax((1, 2)).tolist() == [1, 1]


def test_images_that_affect_each_other_are_mapped_alone():
    model = Lambda(lambda x, a, b: b(a(x - x.mean(0).flip(-1))), conv(3, 6), conv(6, 3))
    images = torch.randn(5, 3, 16, 24)
    alone = [cw.cam.eigen_cam(model, image[None], "parts.0")[0] for image in images]
    assert_near(cw.cam.eigen_cam(model, images, "parts.0"), torch.stack(alone), 1e-5)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.values = nn.Parameter(torch.randn(1, 6, 16, 24))

    def forward(self, images):
        return self.values.expand(len(images), -1, -1, -1)


def test_a_learned_constant_is_no_map():
    model = Lambda(lambda x, a, b, c: c(a(x) + b(x)), conv(3, 6), Positions(), conv(6, 3))
    images = torch.randn(2, 3, 16, 24)
    both, first = (cw.cam.eigen_cam(model, images, name) for name in ("parts.[01]", "parts.0"))
    assert_near(both, first, 1e-5)


def test_channels_last_are_told_even_in_a_cube():
    turned = nn.Sequential(conv(3, 8), Permute([0, 2, 3, 1]), nn.ReLU(), Permute([0, 3, 1, 2]))
    model, images = nn.Sequential(turned, conv(8, 3)), torch.randn(1, 3, 8, 8)
    assert_near(cw.cam.eigen_cam(model, images, "0.2"), cw.cam.eigen_cam(model, images, "0"), 1e-5)


def test_a_call_that_is_never_made_is_named():
    with pytest.raises(cw.SetupError, match="No layer is named '0#2'"):
        cw.cam.eigen_cam(nn.Sequential(conv(3, 4), conv(4, 2)), torch.rand(1, 3, 8, 8), "0#2")


def test_a_score_cam_of_negative_maps_says_why_it_is_blank():
    model = nn.Sequential(conv(3, 4), conv(4, 2))
    model[0].bias = nn.Parameter(torch.full((4,), -99.0))
    with pytest.warns(RuntimeWarning, match="name the activation after this layer"):
        assert not cw.cam.score_cam(model, torch.rand(1, 3, 8, 12), "0").any()
