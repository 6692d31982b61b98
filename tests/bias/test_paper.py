"""The two interventions of section 4.2 of the L-CRP paper."""

import pytest
import torch

import conceptwatch as cw
from benchmarks import zoo
from conceptwatch.bias.sensitivity import perturbations
from conceptwatch.model import read_inputs
from conceptwatch.relevance.recording import record
from conceptwatch.relevance.replay import Replay
from tests.networks import BrightSpots, Skips, assert_near, spots, stripes

from .worlds import BOAT, DOG, Segmenter, scenes


def test_the_eight_perturbations():
    image, background = 3 * torch.rand(3, 20, 20) - 1, torch.rand(20, 20) < 0.5
    image[:, 0, 0], image[:, 0, 1] = -1, 2
    made = list(perturbations(image, background, torch.Generator().manual_seed(0)))
    assert len(made) == 8 and all(
        torch.equal(m[:, ~background], image[:, ~background]) for m in made
    )
    for opaque, half in zip(made[::2], made[1::2], strict=True):
        torch.testing.assert_close(half, (opaque + image) / 2)
    grey_noise, noise, grey, colour = (each[:, background] for each in made[::2])
    assert grey_noise.std(0).max() == 0 < grey_noise.std() and noise.std(0).min() > 0
    assert (grey == 0.5).all() and colour.std(1).max() < 1e-6 < colour.std()


@pytest.mark.parametrize("rule", ["zplus", "epsilon"])
def test_perturbed_relevance_is_that_of_a_fresh_explanation_from_the_same_pixels(rule):
    """With one output and a high bias, every pixel is predicted on every image."""
    model, (images, masks) = Skips(classes=1), stripes(1, classes=2)
    model.head.bias = torch.nn.Parameter(torch.tensor([50.0]))
    result = cw.perturb_backgrounds(model, images, masks, "branch.0.0", rule)
    others = torch.stack(
        [*perturbations(images[0], masks[0] == 0, torch.Generator().manual_seed(0))]
    )
    expected = cw.explain(
        model, torch.cat([images, others]), masks.expand(9, -1, -1), "branch.0.0", rule
    )
    assert_near(result.relevance["branch.0.0"], expected.relevance["branch.0.0"][:1], 1e-5)
    assert_near(result.perturbed["branch.0.0"][0], expected.relevance["branch.0.0"][1:], 1e-4)


def test_a_box_with_no_background_in_view_is_insensitive():
    result = cw.perturb_backgrounds(BrightSpots(), *spots(), "cells")
    pairs = zip(result.relevance["cells"], result.perturbed["cells"], strict=True)
    cut, whole, _ = (cw.functional.background_sensitivity(a[None], b[None]) for a, b in pairs)
    assert whole == pytest.approx(0, abs=1e-6) and cut > 0.01


@pytest.mark.parametrize("name", ["Faster R-CNN", "DETR", "YOLOv5n", "SegFormer-B0"])
def test_a_replay_of_the_same_image_gives_the_same_scores(name):
    case = zoo.build(name, (64, 64))
    model, one = read_inputs(case.model, case.images, case.targets, case.task)
    recording, [image] = record(model, one), one.images
    replay = Replay([recording.recorder.node_of(recording.output[0].scores)])
    same, other = (model.call(lambda i=i: replay.on(i[None])[0]) for i in (image, image.flip(1)))
    assert_near(same.tensor, recording.output[0].scores, 1e-3)
    assert other.shape == same.shape and not torch.allclose(other.tensor, same.tensor)
    if name == "SegFormer-B0":
        flipped = record(model, one.with_images(image.flip(1)[None]))
        assert_near(other.tensor, flipped.output[0].scores, 1e-4)


def test_flipping_a_companions_concept_matters_only_where_the_companion_is():
    pairs = scenes(8, cue=DOG)[::2] + scenes(4, cue=None)[::2]
    images, masks = map(torch.stack, zip(*pairs, strict=True))
    effect = cw.flip_concepts(
        Segmenter(0.3, DOG), images, masks, "concepts", [1, 3], label=BOAT, companion=DOG
    )
    assert_near(effect.with_companion, torch.tensor([[1, 0.7]] * 4).log(), 1e-3)
    assert effect.without_companion.shape == (2, 2) and effect.without_companion.abs().max() < 0.01
    with pytest.raises(cw.SetupError, match="numbers 0 to 3"):
        cw.flip_concepts(Segmenter(), images, masks, "concepts", [4], label=BOAT, companion=DOG)
