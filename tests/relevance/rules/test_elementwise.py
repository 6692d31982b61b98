import pytest
import torch
from torch import nn

from .probe import Probe, signed

KEEPERS = [
    *(
        nn.ReLU(),
        nn.ReLU(inplace=True),
        nn.ReLU6(),
        nn.LeakyReLU(),
        nn.PReLU(),
        nn.ELU(),
        nn.SELU(),
    ),
    *(nn.GELU(), nn.SiLU(inplace=True), nn.Mish(), nn.Hardswish(), nn.Tanh(), nn.Sigmoid()),
    *(nn.Softplus(), nn.Softmax(1), nn.LogSoftmax(1), nn.Dropout(), nn.Dropout2d()),
    *(nn.GroupNorm(2, 4), nn.LayerNorm(6), nn.RMSNorm(6), nn.InstanceNorm2d(4)),
]


@pytest.mark.parametrize("module", KEEPERS, ids=str)
def test_each_value_keeps_its_relevance(module):
    probe = Probe(module, signed(4, 5, 6))
    batch = torch.rand(2, 1, 4, 5, 6, dtype=torch.float64)
    torch.testing.assert_close(probe.backward(batch), batch)


@pytest.mark.parametrize("rule", ["gamma", "epsilon"])
def test_evidence_for_an_unlikely_class_is_still_positive(rule):
    layer = nn.Conv2d(2, 1, 1)
    with torch.no_grad():
        layer.weight.copy_(torch.tensor([1.0, -1.0]).view(1, 2, 1, 1))
        layer.bias.fill_(-3)
    probe = Probe(nn.Sequential(layer, nn.Sigmoid()), torch.ones(1, 2, 1, 1).double(), rule)
    supporting, opposing = probe.backward(probe.output[None]).flatten()
    assert probe.output < 0.5
    assert supporting > 0 > opposing
