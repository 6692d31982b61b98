"""Propagates through one operation in float64, and gives the papers' formulas to compare with."""

import torch
from torch import nn

import conceptwatch as cw
from conceptwatch.isolation import isolated
from conceptwatch.model import FrozenModel
from conceptwatch.relevance.graph import Graph
from conceptwatch.relevance.recipe import Recipe
from conceptwatch.relevance.recording import record_function
from tests.networks import Lambda


class Probe:
    """``operation`` applied to ``x`` (1 × C × H × W), behind a first layer unless ``first``."""

    def __init__(self, operation, x, rule="zplus", first=False):
        operation = operation if isinstance(operation, nn.Module) else Lambda(operation)
        entry = nn.Conv2d(x.shape[1], x.shape[1], 1, bias=False)
        nn.init.dirac_(entry.weight)
        front = [nn.Identity(), nn.Identity()] if first else [entry, nn.LeakyReLU(1.0)]
        model = nn.Sequential(*front, operation).double()
        recipe = Recipe(rule if isinstance(rule, cw.Rule) else cw.Rule(rule))
        frozen = FrozenModel(model, cw.Segmentation(), x.device)
        with isolated(x.device):
            recording = record_function(frozen, x, model, ["1"])
            self.output = recording.output
            scores = recording.recorder.node_of(self.output)
            self.graph = Graph([scores], recording.recorder.image, recipe)
        self.source = recording.calls["1"][0][""].index

    def backward(self, batch):
        with torch.no_grad():
            return dict(self.graph.backward({self.graph.outputs[0]: batch}, [self.source]))[
                self.source
            ]


def contributions(linear, x):
    """z_ij (outputs × inputs) and the bias of an affine function, from its dense Jacobian."""
    bias = linear(torch.zeros_like(x)).detach().flatten()
    jacobian = torch.autograd.functional.jacobian(linear, x).reshape(len(bias), x.numel())
    return jacobian * x.flatten(), bias, jacobian


def share_out(parts, bias_part, relevance, epsilon=0.0):
    """Equations 1 and 2."""
    total = parts.sum(1) + bias_part
    total = total + epsilon * torch.where(total < 0, -1, 1).double()
    return (parts / total[:, None]).nan_to_num(0, 0, 0).T @ relevance.flatten()


def by_formula(rule, z, bias, relevance, mixing=False):
    """Equations A.1, A.3 and A.4. For ``mixing``, z⁺ is the limit of A.3."""
    sign = torch.where(z.sum(1) + bias > 0, 1.0, -1.0).double()
    if rule == "epsilon":
        return share_out(z, bias, relevance, 1e-6)
    if rule == "zplus" and not mixing:
        return share_out(z.clamp(min=0), bias.clamp(min=0), relevance)
    agreeing, agreeing_bias = z * (z * sign[:, None] > 0), bias * (bias * sign > 0)
    if rule == "zplus":
        return share_out(agreeing, agreeing_bias, relevance)
    return share_out(z + 0.25 * agreeing, bias + 0.25 * agreeing_bias, relevance, 1e-6)


def assert_rule(operation, rule, x, mixing=False, formula_for=None):
    probe = Probe(operation, x, rule)
    batch = torch.randn(2, *probe.output.shape, dtype=torch.float64)
    z, bias, jacobian = contributions(formula_for or operation, x)
    for row, actual in zip(batch, probe.backward(batch), strict=True):
        if rule == "gradient":
            expected = jacobian.T @ row.flatten()
        else:
            expected = by_formula(rule, z, bias, row, mixing)
        torch.testing.assert_close(actual.flatten(), expected, rtol=1e-7, atol=1e-8)
    if rule == "zplus":
        assert_jvp_is_transpose(probe, x)


def assert_jvp_is_transpose(probe, x):
    graph = probe.graph
    relevance = torch.rand(2, *probe.output.shape, dtype=torch.float64)
    masks = torch.rand(2, *x.shape, dtype=torch.float64)
    with torch.no_grad():
        [(_, at_image)] = graph.backward({graph.outputs[0]: relevance}, [graph.image])
        [(_, shares)] = graph.jvp(masks, [graph.outputs[0]])
    assert at_image.min() >= 0
    torch.testing.assert_close(
        (at_image * masks).flatten(1).sum(1), (relevance * shares).reshape(2, -1).sum(1)
    )


def signed(*shape):
    return torch.randn(1, *shape, dtype=torch.float64)
