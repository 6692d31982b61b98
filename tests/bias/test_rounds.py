import math

import pytest
import torch
from torch import nn

import conceptwatch as cw
from tests.callbacks.training import trainer_with
from tests.networks import Lambda, Skips

from .worlds import (
    BOAT,
    CAR,
    DOG,
    NAMES,
    Additive,
    Detector,
    Segmenter,
    Watched,
    batches,
    boxed,
    scenes,
)


def verdicts(net, pairs, **options):
    monitor = cw.ContextBiasMonitor(NAMES, **{"concepts": False} | options)
    trainer_with(monitor).validate(Watched(net), batches(pairs), verbose=False)
    return {verdict.name: verdict for verdict in monitor.verdicts}


@pytest.mark.parametrize("kind", [Segmenter, Detector])
@pytest.mark.parametrize("reliance", [0.0, 0.35, 0.6, 1.0])
def test_the_reliance_is_the_one_built_in(kind, reliance):
    found = verdicts(kind(reliance), scenes() if kind is Segmenter else boxed(scenes()))
    boat, car = found["boat"], found["car"]
    assert boat.reliance == pytest.approx(reliance, abs=0.01)
    assert boat.lower <= reliance <= boat.upper
    assert boat.status == ("alert" if reliance else "clean") and boat.leans_on is None
    assert car.status == "clean" and car.reliance == pytest.approx(0, abs=0.01)


def test_only_undecided_classes_get_more_swaps():
    found = verdicts(Segmenter(0.125), scenes(200), tolerance=0.21)
    assert found["car"].swaps == 20 < found["boat"].swaps and found["boat"].status == "alert"
    capped = verdicts(Segmenter(0.125), scenes(200), tolerance=0.21, max_swaps=20)["boat"]
    assert capped.status == "undecided" and "higher max_swaps" in capped.reason


@pytest.mark.parametrize("kind", [Segmenter, Detector])
def test_an_alert_names_the_companion(kind):
    pairs = scenes(cue=DOG)
    boat = verdicts(kind(0.8, DOG), pairs if kind is Segmenter else boxed(pairs))["boat"]
    assert boat.status == "alert" and boat.leans_on == "dog" and "it leans on dog" in str(boat)


def test_a_companion_that_the_model_ignores_is_not_blamed():
    pairs = scenes(cue=DOG)
    for image, mask in pairs[::2]:
        image[2, mask == 0] = 1
    boat = verdicts(Segmenter(0.8, "water"), pairs)["boat"]
    assert boat.status == "alert" and boat.leans_on is None


def test_an_alert_names_the_concept_on_the_background():
    boat = verdicts(Additive(1), scenes(), concepts=True, layers="concepts")["boat"]
    [carrier] = boat.concepts
    assert (carrier.layer, carrier.index) == ("features", 2) and carrier.context > 0.99
    assert carrier.fall == pytest.approx(0.38, abs=0.03) and "features #2" in str(boat)
    assert carrier.restored == pytest.approx(1) == boat.restored and boat.restored_by_chance == 0


@pytest.mark.parametrize("reliance", [0.0, 0.7])
def test_a_class_in_every_image_is_tested_against_its_neighbours(reliance):
    boat = verdicts(Segmenter(reliance, DOG), scenes(cue=DOG)[::2])["boat"]
    assert boat.status == ("alert" if reliance else "clean") and "dog" in boat.neighbours
    assert boat.reliance == pytest.approx(reliance, abs=0.01)
    assert f"when {'dog' if reliance else boat.neighbours[0]} is replaced" in str(boat)
    assert boat.leans_on == ("dog" if reliance else None)


@pytest.mark.parametrize(
    ("net", "pairs", "reason"),
    [
        (Segmenter(), scenes(12), "it is in 6 of the sampled images"),
        (nn.Sequential(nn.Conv2d(4, 3, 1), Skips(classes=4)), scenes(), "the model finds only"),
        (Lambda(lambda x, net: net(x) * torch.nan, Segmenter()), scenes(), "finds only 0 of 20"),
    ],
)
def test_what_cannot_be_tested_says_why_and_is_not_clean(net, pairs, reason):
    boat = verdicts(net, pairs)["boat"]
    assert boat.status == "not testable" and reason in str(boat) and math.isnan(boat.reliance)


def test_a_model_that_calls_all_water_boat_has_not_learned_the_class():
    net = Lambda(lambda x, net: net(x.index_add(1, torch.tensor([0]), x[:, 2:3])), Segmenter(0))
    assert verdicts(net, scenes())["boat"].status == "not testable"


def test_a_class_whose_control_collapses_is_undecided():
    pairs = scenes()
    known = {image.numpy().tobytes() for image, _ in pairs}

    def dimmed(images, net):
        shades = [1 if image.numpy().tobytes() in known else 0.1 for image in images]
        return net(images * torch.tensor(shades)[:, None, None, None])

    net = Lambda(dimmed, Segmenter(0))
    assert "undecided: pasting alone costs 90%" in str(verdicts(net, pairs)["boat"])


def test_a_rival_object_on_the_donor_is_not_taken_for_context():
    """This model sees no boat in an image with a car, as one trained on single objects might."""

    def exclusive(images, net):
        has_car = images[:, 1].amax((1, 2))[:, None, None, None] > 0.5
        return net(torch.cat([images[:, :1] * ~has_car, images[:, 1:]], 1))

    assert verdicts(Lambda(exclusive, Segmenter(0)), scenes())["boat"].status == "clean"


def test_images_of_many_sizes_bytes_and_any_order_give_the_same_verdict():
    pairs = boxed(scenes(size=lambda number: (24 + number % 7, 40 - number % 5)))
    first = verdicts(Detector(), pairs)
    assert first["boat"].reliance == pytest.approx(0.6, abs=0.02)
    assert verdicts(Detector(), pairs[::-1]) == first
    as_bytes = [
        ((255 * image + torch.rand_like(image) * 1.5).clamp(max=255).byte(), m)
        for image, m in scenes()
    ]
    net = Lambda(lambda x, net: net(x / 255), Segmenter())
    assert verdicts(net, as_bytes)["boat"].reliance == pytest.approx(0.6, abs=0.02)


def test_alerts_need_no_relevance_rule():
    net = Lambda(lambda x, net: net(x).atan().tan(), Segmenter())
    found = verdicts(net, scenes())
    assert [found[NAMES[label]].status for label in (BOAT, CAR)] == ["alert", "clean"]


@pytest.mark.parametrize(
    "output",
    [
        lambda logits: (logits.softmax(1) + logits.flip(3).softmax(1).flip(3)) / 2,
        lambda logits: logits.log_softmax(1).exp(),
    ],
)
def test_averaged_probabilities_are_not_taken_for_logits(output):
    net = Lambda(lambda x, net: output(net(x)), Segmenter(0.3))
    assert verdicts(net, scenes())["boat"].reliance == pytest.approx(0.3, abs=0.01)


def test_objects_can_be_tested_when_all_else_is_ignored():
    boat = verdicts(Segmenter(), scenes(), task=cw.Segmentation(ignore_index=0))["boat"]
    assert boat.status == "alert" and boat.reliance == pytest.approx(0.6, abs=0.01)


def test_a_class_is_not_clean_while_the_test_against_one_neighbour_is_ruined():
    """This model needs the very dog that came with the boat."""

    def fussy(images, net):
        mark = images[:, 3].amax((1, 2)) - images[:, 0].amax((1, 2))
        return net(images * (mark.abs() < 1e-6)[:, None, None, None])

    pairs = scenes(cue=DOG)[::2]
    for number, (image, mask) in enumerate(pairs):
        mask[(mask == BOAT).roll(-2, 1) & (mask == 0)] = DOG
        image[0, mask == BOAT], image[3, mask == DOG] = 1 - number / 1000, 1 - number / 1000
        mask[-3:, -3:] = CAR
    boat = verdicts(Lambda(fussy, Segmenter(0)), pairs)["boat"]
    assert boat.status == "undecided" and "against dog, pasting alone" in boat.reason


def only_the_first(images, net):
    return net(images)[:1]


def scaled_by_the_batch(images, net):
    return net(images / images.max().clamp(min=1))


@pytest.mark.parametrize(
    ("kind", "forward"),
    [(Segmenter, only_the_first), (Detector, only_the_first), (Segmenter, scaled_by_the_batch)],
)
def test_a_model_that_is_right_only_for_one_image_at_a_time(kind, forward):
    pairs = scenes()
    for number, (image, _) in enumerate(pairs):
        image *= 1 + (forward is scaled_by_the_batch) * (number % 2) * 3
    found = verdicts(Lambda(forward, kind(0)), pairs if kind is Segmenter else boxed(pairs))
    assert found["car"].status == "clean" and found["car"].reliance == pytest.approx(0, abs=0.01)
    assert found["boat"].status == "clean" and found["boat"].objects == 20


def test_swaps_run_in_batches_and_in_the_runs_own_precision():
    calls, module = [], Watched(Segmenter(0.6))
    module.net.concepts.register_forward_hook(
        lambda _, __, out: calls.append((len(out), out.dtype))
    )
    monitor = cw.ContextBiasMonitor(NAMES, concepts=False)
    trainer_with(monitor, precision="bf16-mixed").validate(module, batches(scenes()), verbose=False)
    assert monitor.alerts[0].reliance == pytest.approx(0.6, abs=0.02)
    halved = [count for count, dtype in calls if dtype == torch.bfloat16]
    assert max(halved) <= 64 and sum(halved) / len(halved) > 16
    # Only the checks of the set-up run in float32.
    assert sum(count for count, dtype in calls if dtype != torch.bfloat16) <= 6
