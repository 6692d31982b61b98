import pytest
import torch
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from tests.networks import Lambda, conv, norm

from .probe import (
    Probe,
    assert_jvp_is_transpose,
    assert_rule,
    by_formula,
    contributions,
    share_out,
    signed,
)

RULES = ["zplus", "gamma", "epsilon", "gradient"]


def frozen_norm(channels):
    layer = FrozenBatchNorm2d(channels)
    layer.load_state_dict(norm(channels).state_dict())
    return layer


LAYERS = {
    "convolution": lambda: conv(4, 5),
    "no bias": lambda: conv(4, 5, bias=False),
    "strided": lambda: nn.Conv2d(4, 5, (3, 2), stride=(2, 3), padding=(0, 1)),
    "grouped": lambda: conv(4, 6, groups=2),
    "depthwise": lambda: conv(4, 4, groups=4),
    "dilated": lambda: nn.Conv2d(4, 5, 3, padding=2, dilation=2),
    "same padding": lambda: nn.Conv2d(4, 5, 3, padding="same"),
    "transposed": lambda: nn.ConvTranspose2d(4, 3, 3, stride=2, padding=1, output_padding=1),
    "one-dimensional": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 3, 3)),
    "three-dimensional": lambda: Lambda(lambda x, layer: layer(x[None]), nn.Conv3d(1, 2, 2)),
    "linear": lambda: nn.Sequential(nn.Flatten(), nn.Linear(4 * 5 * 6, 7)),
    "linear on tokens": lambda: Lambda(lambda x, f: f(x.flatten(2).mT), nn.Linear(4, 7)),
    "linear on channels": lambda: Lambda(lambda x, f: f(x.permute(0, 2, 3, 1)), nn.Linear(4, 7)),
    "weight on the left": lambda: Lambda(lambda x, f: f.weight @ x[0], nn.Linear(5, 3)),
    "with batch norm": lambda: nn.Sequential(conv(4, 5), norm(5)),
    "with a batch norm's eps": lambda: nn.Sequential(conv(4, 5), nn.BatchNorm2d(5, eps=0.3)),
    "with frozen batch norm": lambda: nn.Sequential(conv(4, 5), frozen_norm(5)),
    "grouped transposed with batch norm": lambda: nn.Sequential(
        nn.ConvTranspose2d(4, 6, 2, stride=2, groups=2), norm(6)
    ),
    "with constants": lambda: Lambda(lambda x, f: -2 * f(x) / 3 - 0.1, conv(4, 5)),
    "parallel branches": lambda: Lambda(
        lambda x, a, b, c: a(x) + b(x) + c(x),
        nn.Sequential(conv(4, 4, 1, groups=2), norm(4)),
        nn.Sequential(conv(4, 4, groups=2), norm(4)),
        norm(4),
    ),
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("rectified", [False, True])
def test_a_layer_follows_the_formula(name, rule, rectified):
    x = signed(4, 5, 6)
    assert_rule(LAYERS[name]().double().eval(), rule, x.abs() if rectified else x)


def enlarged(x, factor=2):
    return nn.functional.interpolate(x, scale_factor=factor)


COPIES = {
    "doubled": enlarged,
    "tripled": lambda x: enlarged(x, 3),
    "nearly doubled": lambda x: enlarged(x, 2.1),
    "joined": lambda x: torch.cat([x[:, 1:], x[:, :1].flip(2)], 1),
    "joined with itself": lambda x: torch.cat([x[:, :2]] * 2, -3),
    "joined with a constant": lambda x: torch.cat([x[:, 1:], x.new_zeros(1, 1, 4, 4)], 1),
    "joined with nothing": lambda x: torch.cat([x, x[:, :0]], 1),
    "side by side": lambda x: torch.cat([x, x], 3),
    "a decoder's": lambda x: torch.cat([enlarged(x[:, :3, :2, 1:3]), x[:, 3:]], 1),
}
AFTER_COPIES = {
    "with batch norm": lambda: nn.Sequential(conv(4, 3), norm(3)),
    "pointwise": lambda: conv(4, 3, 1),
    "uneven": lambda: nn.Conv2d(4, 3, (2, 3), padding=(1, 0)),
    "wide margin": lambda: nn.Conv2d(4, 3, 1, padding=1),
    **{name: LAYERS[name] for name in ("strided", "dilated", "grouped", "transposed")},
}


@pytest.mark.parametrize("rule", RULES[:3])
@pytest.mark.parametrize("copies", COPIES)
def test_a_layer_on_joined_or_enlarged_maps_follows_the_formula(copies, rule):
    x = signed(4, 4, 4)
    x[:, 3].abs_()
    copy = COPIES[copies]
    origins = contributions(copy, x)[2]
    for build in AFTER_COPIES.values():
        layer = build().double().eval()
        probe = Probe(nn.Sequential(Lambda(copy), layer), x, rule)
        relevance = torch.rand_like(probe.output)
        on_copies = by_formula(rule, *contributions(layer, copy(x))[:2], relevance)
        torch.testing.assert_close(probe.backward(relevance[None]).flatten(), on_copies @ origins)
        if rule == "zplus":
            assert_jvp_is_transpose(probe, x)


@pytest.mark.parametrize("rule", ["zplus", "gamma", "epsilon"])
@pytest.mark.parametrize("name", ["convolution", "strided", "grouped", "transposed"])
def test_the_first_layer_is_flat(name, rule):
    layer, x = LAYERS[name]().double(), signed(4, 5, 6)
    probe = Probe(layer, x, rule, first=True)
    relevance = torch.rand_like(probe.output)
    connected = (contributions(layer, x)[2] != 0).double()
    expected = share_out(connected, 0, relevance)
    torch.testing.assert_close(probe.backward(relevance[None]).flatten(), expected)
