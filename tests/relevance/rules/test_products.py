import pytest
import torch
from torch import nn
from torch.nn import functional as F

import conceptwatch as cw
from tests.networks import Lambda

from .probe import Probe, assert_rule, signed


@pytest.mark.parametrize(
    "gated",
    [
        lambda signal, other: signal * other.sigmoid(),
        lambda signal, other: F.hardsigmoid(other) * signal,
        lambda signal, other: signal * (1 + other.tanh()),
        lambda signal, other: other.mean((2, 3), keepdim=True).expand_as(signal) * signal,
        lambda signal, other: signal / other.exp(),
        lambda signal, other: (signal.sigmoid() * other[:, :1].sigmoid()).sqrt(),
    ],
)
def test_the_signal_takes_all_and_the_gate_nothing(gated):
    probe = Probe(lambda x: gated(*x.chunk(2, 1)), signed(4, 5, 6))
    batch = torch.rand(2, 1, 2, 5, 6, dtype=torch.float64)
    torch.testing.assert_close(probe.backward(batch), torch.cat([batch, 0 * batch], 2))


def test_equal_factors_get_half_each():
    probe = Probe(lambda x: x[:, :2] * F.gelu(x[:, 2:]), signed(4, 5, 6))
    batch = torch.rand(2, 1, 2, 5, 6, dtype=torch.float64)
    torch.testing.assert_close(probe.backward(batch), torch.cat([batch, batch], 2) / 2)


@pytest.mark.parametrize("rule", ["zplus", "gamma", "epsilon"])
@pytest.mark.parametrize(
    "attention",
    [
        F.scaled_dot_product_attention,
        lambda q, k, v: (q @ k.mT / 6**0.5).softmax(-1) @ v,
        lambda q, k, v: (v.mT @ (k @ q.mT / 6**0.5).softmax(-2)).mT,
    ],
)
def test_attention_is_a_fixed_mix_of_its_values(attention, rule):
    x = signed(6, 5, 6)
    queries, keys, _ = x.chunk(3, 1)
    weights = (queries @ keys.mT / 6**0.5).softmax(-1)
    assert_rule(
        lambda x: attention(*x.chunk(3, 1)),
        rule,
        x,
        mixing=True,
        formula_for=lambda x: weights @ x[:, 4:],
    )


def test_torchs_own_transformer_layer_keeps_relevance():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, bias=False)
    probe = Probe(Lambda(lambda x, layer: layer(x.flatten(2).mT), layer), signed(8, 3, 3))
    relevance = probe.backward(torch.ones_like(probe.output)[None])
    assert relevance.min() >= 0
    assert 0.9 < relevance.sum() / probe.output.numel() <= 1 + 1e-9


def test_a_product_of_two_feature_matrices_is_refused():
    with pytest.raises(cw.NoRuleError, match=r"'bmm' in module '2'.*softmax"):
        Probe(lambda x: x @ x.mT, signed(2, 3, 3))


def test_attention_whose_values_are_constants_passes_no_relevance_on():
    values = torch.rand(5, 6, dtype=torch.float64)
    probe = Probe(lambda x: x + (x @ x.mT / 2).softmax(-1) @ values, signed(2, 5, 6).abs())
    x = probe.backward(torch.ones(1, 1, 2, 5, 6, dtype=torch.float64))
    assert x.min() > 0 and x.max() < 1
