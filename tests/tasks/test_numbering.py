"""Masks and models that do not fit each other are refused, with the values that show it."""

import pytest
import torch
from torch import nn

import conceptwatch as cw
from tests.networks import BrightSpots, conv, spots


def audit(outputs, *values):
    """Each image has two of the values, so that none tells alone."""
    masks = torch.zeros(len(values), 8, 8, dtype=torch.long)
    masks[:, :4], masks[:, 4:] = values[0], torch.tensor(values)[:, None, None]
    batches = [(torch.rand(1, 3, 8, 8), mask[None]) for mask in masks]
    return cw.audit(nn.Sequential(conv(3, 4), conv(4, outputs)), batches, concepts=False)


@pytest.mark.parametrize(
    ("outputs", "values", "message"),
    [
        (3, (0, 7, 26), r"hold \[7, 26\]"),
        (3, (1, 2, 3), "count from 1"),
        (2, (0, 255), r"hold \[255\].*No mask has class 1"),
    ],
)
def test_values_that_the_model_lacks(outputs, values, message):
    with pytest.raises(cw.SetupError, match=message):
        audit(outputs, *values)


def test_one_further_value_is_ignored():
    assert {each.label for each in audit(3, 0, 1, 2, 255).verdicts} == {0, 1, 2}


@pytest.mark.parametrize(
    ("model", "images", "targets"),
    [
        (nn.Conv3d(1, 2, 1), torch.rand(2, 1, 4, 8, 8), torch.ones(2, 4, 8, 8).long()),
        (nn.Sequential(nn.Conv2d(3, 2, 8), nn.Flatten()), torch.rand(2, 3, 8, 8), torch.arange(2)),
    ],
    ids=["volumes", "classifier"],
)
def test_what_is_not_supported_says_so(model, images, targets):
    with pytest.raises(cw.SetupError, match="not supported"):
        cw.explain(model, images, targets)


def test_a_rotated_box_is_refused():
    boxes = [{"boxes": torch.tensor([[4.0, 4, 2, 2, 1]]), "labels": torch.tensor([0])}]
    with pytest.raises(cw.SetupError, match=r"[Rr]otated"):
        cw.explain(BrightSpots(), spots()[0], boxes)
