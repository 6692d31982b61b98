import pytest
import torch
from torch import nn

import conceptwatch as cw
from tests.networks import assert_near, conv

from .probe import assert_rule, signed

# Each with the shape in which its groups are the rows, and that of its weights.
NORMS = {
    "group": (lambda: nn.GroupNorm(2, 4), (2, -1), (4, 1, 1)),
    "layer": (lambda: nn.LayerNorm((5, 6)), (4, -1), (5, 6)),
    "instance": (lambda: nn.InstanceNorm2d(4, affine=True), (4, -1), (4, 1, 1)),
}


@pytest.mark.parametrize("name", NORMS)
def test_under_epsilon_a_norm_is_linear_with_its_deviation_held_constant(name):
    build, rows, shape = NORMS[name]
    norm, x = build().double(), signed(4, 5, 6)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    deviation = (x.view(rows).var(1, correction=0, keepdim=True) + norm.eps).sqrt()

    def linear(values):
        centred = values.view(rows) - values.view(rows).mean(1, keepdim=True)
        return (centred / deviation).view_as(x) * norm.weight.view(shape) + norm.bias.view(shape)

    torch.testing.assert_close(linear(x), norm(x))
    assert_rule(norm, "epsilon", x, formula_for=linear)


@pytest.mark.parametrize("norm", [nn.GroupNorm(2, 8), nn.InstanceNorm2d(8)], ids=str)
def test_a_batch_gives_each_images_own_relevance(norm):
    model = nn.Sequential(conv(3, 8), nn.ReLU(), conv(8, 8), norm, nn.ReLU(), conv(8, 2)).double()
    images, masks = torch.randn(4, 3, 8, 8).double(), torch.randint(2, (4, 8, 8))

    def relevance(images, masks):
        return cw.explain(model, images, masks, "0", "epsilon", signed_concepts=0).relevance["0"]

    alone = torch.cat([relevance(i[None], m[None]) for i, m in zip(images, masks, strict=True)])
    assert_near(relevance(images, masks), alone, 1e-5)
