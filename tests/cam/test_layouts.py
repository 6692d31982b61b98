"""A layer gives the same map whether its channels come first or last, or it has tokens."""

import pytest
import torch
from torch import nn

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
