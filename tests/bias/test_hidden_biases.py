"""Biases that a mean over pasted objects does not show, and look-alikes that are none."""

import json
import math

import pytest
import torch
from PIL import Image
from torch.nn import ModuleList
from torch.nn.functional import avg_pool2d, max_pool2d

import conceptwatch as cw
from tests.networks import Lambda

from .worlds import BOAT, CAR, NAMES, Detector, Segmenter, batches, boxed, scenes

WATER = 2


def verdicts(net, pairs, names=NAMES, **options):
    result = cw.audit(net, batches(pairs), names, concepts=False, **options)
    return {verdict.name: verdict for verdict in result.verdicts}


def seeing(boat, kind=Segmenter):
    """A network whose belief in a boat is ``boat(the boat's channel, the water's)``."""

    def forward(images, net):
        images = torch.stack(list(images))
        return net(torch.cat([boat(images[:, :1], images[:, WATER : WATER + 1]), images[:, 1:]], 1))

    return Lambda(forward, kind(0))


def test_a_cue_that_touches_the_object_is_an_alert():
    pairs = scenes()
    for image, mask in pairs[::2]:
        image[WATER] *= max_pool2d((mask == BOAT)[None].float(), 3, 1, 1)[0]
    net = seeing(lambda boat, water: boat * (0.4 + 0.6 * max_pool2d(water, 9, 1, 4)))
    boat = verdicts(net, pairs)["boat"]
    assert (boat.status, boat.test) == ("alert", "rim") and "what touches it" in str(boat)
    assert boat.reliance == pytest.approx(0.6, abs=0.03) == boat.loss


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("reliance", [0, 0.7])
def test_a_cue_that_nine_in_ten_other_images_have_too(reliance, seed):
    pairs = scenes(400)
    for number, (image, mask) in enumerate(pairs[1::2]):
        image[WATER, mask == 0] = float(number % 10 > 0)
    boat = verdicts(Segmenter(reliance), pairs, seed=seed)["boat"]
    assert boat.status == ("alert" if reliance else "clean")
    assert boat.test == ("worst backgrounds" if reliance else "background")
    assert boat.reliance == pytest.approx(reliance, abs=0.02)


def test_backgrounds_that_are_as_often_bad_among_the_controls_are_no_alert():
    pairs = scenes(400)
    for number, (image, mask) in enumerate(pairs):
        image[WATER, mask == 0] = float(number // 2 % 8 > 0)
    assert verdicts(Segmenter(0.7), pairs)["boat"].status != "alert"


def crosses():
    """Boats that fill under half of their boxes, with water between their arms."""
    pairs = scenes()
    targets = [target for _, target in boxed(pairs)]
    for (image, mask), target in zip(pairs[::2], targets[::2], strict=True):
        left, top, right, bottom = target["boxes"][0].int().tolist()
        mask[:] = 0
        mask[(top + bottom) // 2, left:right] = mask[top:bottom, (left + right) // 2] = BOAT
        image[0], image[WATER] = mask == BOAT, mask == 0
        image += 0.002 * torch.rand_like(image)
    return pairs, targets


def test_a_cue_inside_the_box_is_an_alert():
    pairs, targets = crosses()
    found = verdicts(Detector(0.6), [(i, t) for (i, _), t in zip(pairs, targets, strict=True)])
    assert found["boat"].reliance == pytest.approx(0.6, abs=0.03) and found["car"].status == "clean"


@pytest.mark.parametrize("reliance", [0, 0.8])
def test_a_box_with_a_cue_that_clings_to_its_object_is_clean_only_if_the_model_is_sound(reliance):
    pairs, rows, columns = [], *torch.meshgrid(torch.arange(48), torch.arange(48), indexing="ij")
    for number in range(60):
        down, across = torch.randint(16, 32, (2,))
        distance = (rows - down).abs(), (columns - across).abs()
        cross = (torch.minimum(*distance) <= 1) & (torch.maximum(*distance) <= 12)
        cross |= sum(distance) == 9
        image = 0.002 * torch.rand(4, 48, 48)
        image[number % 2, cross] = 1
        if number % 2 == 0:
            image[WATER] += (max_pool2d(cross[None].float(), 3, 1, 1)[0] > 0) & ~cross
        pairs.append((image, cross * (BOAT, CAR)[number % 2]))
    boat = verdicts(Detector(reliance), boxed(pairs))["boat"]
    assert (boat.status == "clean") == (not reliance)
    if reliance:
        assert boat.test == "inner rim" and "instance masks" in boat.reason
        assert boat.reliance == pytest.approx(reliance, abs=0.1)


@pytest.mark.parametrize("kind", [Segmenter, Detector])
def test_a_phantom_is_an_alert_of_its_own(kind):
    pairs = scenes()
    if kind is Detector:
        # A detector has to know where to put its box, so the water marks the place.
        for image, mask in pairs[::2]:
            image[WATER] = max_pool2d((mask == BOAT)[None].float(), 7, 1, 3)[0]

    def boat(boat, water):
        if kind is Detector:
            water = -max_pool2d(-(water > 0.5).float(), 7, 1, 3)
        return boat + (boat.amax((2, 3), keepdim=True) < 0.5) * 0.8 * water

    found = verdicts(seeing(boat, kind), pairs if kind is Segmenter else boxed(pairs))
    assert found["boat"].status == "alert" and found["boat"].has_phantom
    # The foreign image's object is erased in both images, which can spoil the mark.
    assert (0.3 if kind is Detector else 0.78) < found["boat"].phantom < 0.82
    assert abs(found["boat"].reliance) < 0.02 and found["boat"].predicted_instead is None
    assert found["car"].phantom == pytest.approx(0, abs=0.01) and found["car"].status == "clean"


@pytest.mark.parametrize("ignored_rows", [0, 2])
@pytest.mark.parametrize("kind", [Segmenter, Detector])
def test_a_class_in_every_image_is_clean_only_if_it_is_sound(kind, ignored_rows):
    pairs = scenes(120)[::2]
    for _, mask in pairs if kind is Segmenter else ():
        mask[:ignored_rows][mask[:ignored_rows] == 0] = 255
    pairs = pairs if kind is Segmenter else boxed(pairs)
    assert verdicts(kind(0), pairs)["boat"].status == "clean"
    biased = verdicts(kind(0.8), pairs)["boat"]
    assert biased.status == "undecided" and "backgrounds=" in biased.reason
    dry = [image * 0.002 for image in torch.rand(12, 4, 30, 20)]
    assert verdicts(kind(0), pairs, backgrounds=dry)["boat"].status == "clean"
    alert = verdicts(kind(0.8), pairs, backgrounds=dry)["boat"]
    assert alert.status == "alert" and alert.reliance == pytest.approx(0.8, abs=0.02)


@pytest.mark.parametrize("needs", ["water", "its position", "nothing"])
def test_a_class_in_every_image_has_an_alert_if_it_needs_a_part_of_the_image(needs):
    pairs = []
    for top, left in torch.randint(3, 9, (60, 2)).tolist():
        image, mask = 0.002 * torch.rand(4, 40, 40), torch.zeros(40, 40, dtype=torch.long)
        mask[top : top + 4, left : left + 4] = BOAT
        image[WATER, :16, :16] += mask[:16, :16] == 0
        image[0] += mask
        image[3] += 0.3 * torch.rand(()) * (mask == 0)
        pairs.append((image, mask))
    corner = torch.arange(40).maximum(torch.arange(40)[:, None]) < 16

    def boat(boat, water):
        cues = {"water": max_pool2d(water, 5, 1, 2).clamp(max=1), "its position": corner}
        return boat * (0.2 + 0.8 * cues.get(needs, 1))

    found = verdicts(seeing(boat), pairs)["boat"]
    assert (
        found.status == {"water": "alert", "its position": "undecided", "nothing": "clean"}[needs]
    )
    if needs == "water":
        assert found.reliance == pytest.approx(0.8, abs=0.05) and "at other places" in str(found)


@pytest.mark.parametrize("blank", [0.0, -2.0])
def test_the_blank_around_a_field_of_view_is_no_place(blank):
    pairs, rows, columns = [], *torch.meshgrid(torch.arange(40), torch.arange(40), indexing="ij")
    in_view = torch.hypot(rows - 19.5, columns - 19.5) < 14
    for top, left in torch.randint(15, 22, (60, 2)).tolist():
        image, mask = 0.002 * torch.rand(4, 40, 40), torch.zeros(40, 40, dtype=torch.long)
        mask[top : top + 4, left : left + 4] = BOAT
        image[0] += mask
        image[WATER] = torch.where(in_view, 0.5 + 0.5 * torch.rand(40, 40), blank)
        pairs.append((image, mask))
    net = seeing(lambda boat, water: boat * (avg_pool2d(water, 9, 1, 4) > 0.4))
    assert verdicts(net, pairs)["boat"].status == "undecided"


@pytest.mark.parametrize(("on_edge", "width"), [(0.2, 256), (0.2, 240), (0.3, 256)])
def test_an_edge_that_the_labels_miss_excuses_only_a_loss_under_the_tolerance(on_edge, width):
    pairs = scenes(40, size=lambda _: (24, width))
    for image, mask in pairs[::2]:
        image[WATER] *= max_pool2d((mask == BOAT)[None].float(), 3, 1, 1)[0]

    def boat(boat, water):
        # Only an edge that runs all the way round counts, which no other boat's does.
        filled = -max_pool2d(-(boat + water).clamp(max=1), 3, 1, 1)
        is_whole = (filled + 1 - boat).amin((2, 3), keepdim=True) > 0.9
        return boat * (1 - on_edge * ~is_whole)

    found = verdicts(seeing(boat), pairs)["boat"]
    assert found.loss == pytest.approx(on_edge, abs=0.02)
    # In the narrower image the margin is less than a pixel.
    assert (found.status == "clean") == ((on_edge, width) == (0.2, 256))


def test_a_class_that_needs_more_than_its_neighbours_is_not_clean():
    pairs = scenes(120, cue=3)[::2]
    for image, mask in pairs:
        mask[:, 4:][mask[:, 4:] == 0] = CAR
        image[1], image[WATER, -1, :2] = (mask == CAR) + 0.002 * torch.rand(24, 24), 1
        mask[-1, :2] = 255
    assert verdicts(Segmenter(0), pairs)["boat"].status == "clean"
    boat = verdicts(Segmenter(0.9), pairs)["boat"]
    assert boat.status == "undecided" and boat.neighbours and boat.loss > 0.3


@pytest.mark.parametrize("scale", ["bytes", "imagenet"])
def test_a_folder_of_backgrounds_gets_the_images_colour_scale(tmp_path, scale):
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    mean, deviation = (mean, deviation) if scale == "imagenet" else (0, 1 / 255)
    for number in range(9):
        (tmp_path / "a b").mkdir(exist_ok=True)
        Image.new("RGB", (40 + number, 30), (0, 0, 102)).save(tmp_path / "a b" / f"{number}.PNG")
    (tmp_path / "notes.txt").write_text("no picture")

    def forward(images, net):
        return net(torch.cat([images * deviation + mean, 0 * images[:, :1]], 1).clamp(min=0))

    pairs = [((image[:3] - mean) / deviation, mask) for image, mask in scenes()[::2]]
    boat = verdicts(Lambda(forward, Segmenter(1)), pairs, backgrounds=tmp_path)["boat"]
    assert boat.status == "alert" and boat.reliance == pytest.approx(0.6, abs=0.02)


@pytest.mark.parametrize(
    ("backgrounds", "message"),
    [
        ("no/such/folder", "has 0 images in 'no/such/folder'"),
        (3, "must be a folder or a data set"),
        ([1] * 9, "Background 0 is int"),
        ([torch.rand(3, 8, 8)] * 9, "has 3 channels, and the images have 4"),
    ],
)
def test_unusable_backgrounds_are_refused(backgrounds, message):
    with pytest.raises(cw.SetupError, match=message):
        verdicts(Segmenter(), scenes(16), backgrounds=backgrounds)


def test_a_class_that_depends_on_its_place_is_clean():
    pairs = []
    for image, mask in scenes(120):
        top = int(mask.any(1).nonzero()[0])
        move = (16 if BOAT in mask else 1) - top
        pairs.append((image.roll(move, 1), mask.roll(move, 0)))
    net = seeing(lambda boat, _: boat * (torch.arange(24) >= 12)[:, None])
    assert verdicts(net, pairs)["boat"].status == "clean"


@pytest.mark.parametrize("label", [0, 255])
def test_padding_is_no_background(label):
    pairs = []
    for image, mask in scenes(120):
        image[WATER, mask == 0] += 1
        sides = (0, 24, 0, 0) if BOAT in mask else (0, 0, 0, 24)
        rest = (0, 0, 0, 24) if BOAT in mask else (0, 24, 0, 0)
        image, mask = (
            torch.nn.functional.interpolate(each[None].float(), (24 + rest[3], 24 + rest[1]))[0]
            for each in (image, mask[None])
        )
        pad = torch.nn.functional.pad
        pairs.append((pad(image, sides), pad(mask[0].long(), sides, value=label)))

    def boat(boat, water):
        return boat * avg_pool2d((boat + water).clamp(max=1), 5, 1, 2, count_include_pad=False)

    assert verdicts(seeing(boat), pairs)["boat"].status == "clean"


def clips(levels):
    """Each clip has its own level of water. Boats are in the even ones."""
    pairs = scenes(30 * len(levels))
    for number, (image, mask) in enumerate(pairs):
        image[WATER] = levels[number % len(levels)] * (mask == 0)
    return pairs


def test_frames_of_a_clip_count_as_one_observation():
    few = verdicts(Segmenter(1), clips([0.99, 0.6, 0.8, 0.85, 0.95, 0.65]))["boat"]
    assert few.reliance > 0.2 and few.status == "undecided"
    # What all clips agree on needs no more of them.
    clear = verdicts(Segmenter(1), clips([0.99, 0.1, 0.93, 0.16, 0.87, 0.22]))["boat"]
    assert clear.reliance > 0.8 and clear.lower > few.lower + 0.3


def test_groups_widen_the_bounds_of_images_that_do_not_look_alike():
    pairs = clips([0.99, 0.6, 0.8, 0.85, 0.95, 0.65])
    for image, _ in pairs:
        image[1] += 0.3 * torch.rand(1, 24) * (image[0] < 0.5) * (image[1] < 0.5)
    data = [(*pair, number % 6) for number, pair in enumerate(pairs)]
    assert verdicts(Segmenter(1), data)["boat"].status == "alert"
    assert verdicts(Segmenter(1), data, groups=lambda b: b[2])["boat"].status == "undecided"
    too_few = verdicts(Segmenter(1), data, groups=lambda batch: batch[2] % 2)["boat"]
    assert too_few.status == "not testable" and "1 of the groups" in too_few.reason
    with pytest.raises(cw.SetupError, match="for each of the batch's 8 images"):
        verdicts(Segmenter(1), data, groups=lambda batch: "clip one")


def test_a_model_that_ignores_context_only_beside_a_hard_edge_is_an_alert():
    def boat(boat, water):
        is_soft = ((boat > 0.1) & (boat < 0.5)).flatten(1).any(1)[:, None, None, None]
        return boat * torch.where(is_soft, 0.3 + 0.7 * water.amax((2, 3), keepdim=True), 1)

    pairs = scenes()
    for image, mask in pairs[::2]:
        edge = (max_pool2d((mask == BOAT)[None].float(), 3, 1, 1)[0] > 0) & (mask == 0)
        image[0, edge], image[WATER, edge] = 0.3, 0.7
    found = verdicts(seeing(boat), pairs)["boat"]
    assert found.status == "alert" and found.reliance == pytest.approx(0.7, abs=0.03)


def by_queries(scale):
    def forward(images, net):
        classes = (20 * torch.eye(4, 5) + 18 * (torch.arange(5) == 4) + 0 * images.sum()).softmax(1)
        masks = net(images).exp().logit(1e-4).sigmoid()
        return scale * torch.einsum("qc,bqhw->bchw", classes[:, :4], masks)

    return Lambda(forward, Segmenter(0.5))


def test_probabilities_are_told_from_logits_or_stated():
    assert verdicts(by_queries(1), scenes())["boat"].reliance == pytest.approx(0.5, abs=0.02)
    opaque = Lambda(lambda x, net: net.features(0.9 * net(x).exp()), Segmenter(0.5))
    guessed = verdicts(opaque, scenes())["boat"].reliance
    stated = verdicts(opaque, scenes(), task=cw.Segmentation(probabilities=True))["boat"].reliance
    assert stated == pytest.approx(0.5, abs=0.02) != guessed


@pytest.mark.parametrize(("kind", "seen"), [(Segmenter, "background"), (Detector, "nothing")])
def test_an_alert_says_what_the_model_predicts_instead(kind, seen):
    pairs = scenes() if kind is Segmenter else boxed(scenes())
    assert f"predicts {seen} instead" in str(verdicts(kind(0.9), pairs)["boat"])
    assert verdicts(kind(0.3), pairs)["boat"].predicted_instead is None


def needy_and_sound_boats(count):
    """Only the boats that have a dog on board need the water."""
    pairs = scenes(count)
    for image, mask in pairs[::4]:
        image[3, mask == BOAT] = 0.01

    def forward(images, nets):
        has_dog = images[:, 3:].amax((2, 3), keepdim=True) > 0.005
        return torch.where(has_dog, *(net(images) for net in nets))

    return Lambda(forward, ModuleList([Segmenter(0.6), Segmenter(0)])), pairs


def test_an_undecided_class_says_how_many_objects_would_decide_it():
    few = verdicts(*needy_and_sound_boats(16))["boat"]
    assert few.status == "undecided" and f"about {few.objects_needed} more objects" in str(few)
    assert verdicts(*needy_and_sound_boats(2 * (8 + few.objects_needed)))["boat"].status == "alert"


def test_the_release_check(tmp_path):
    binary = [(image, (mask == BOAT).long()) for image, mask in scenes(120)]
    net = Lambda(lambda x, net: net(x)[:, :2], Segmenter(0))
    result = cw.audit(net, batches(binary), NAMES[:2], concepts=False, fail_on_alert=True)
    assert [verdict.is_background for verdict in result.verdicts] == [True, False]
    result.save(tmp_path / "report.json")
    background, boat = json.loads((tmp_path / "report.json").read_bytes())["classes"]
    assert background["phantom"] is None and math.isclose(boat["phantom"], 0, abs_tol=0.01)
    with pytest.raises(cw.BiasCheckError, match=r"^boat loses 30%.*more objects"):
        verdicts(*needy_and_sound_boats(16), fail_on_alert=True)
    with pytest.raises(cw.BiasCheckError, match="Too few classes"):
        verdicts(Segmenter(0), scenes(12), fail_on_alert=True)


@pytest.mark.parametrize("seed", range(3))
def test_a_common_cue_is_found_for_a_class_whose_scores_are_noisy(seed):
    """A third of all backgrounds halve the boat's score. Those that lack water take all of it."""
    pairs, chance = scenes(400), torch.Generator().manual_seed(seed)
    for number, (image, mask) in enumerate(pairs):
        lacks_water = number % 20 == 1
        level = 0.55 if torch.rand((), generator=chance) < 1 / 3 else 1.0
        image[WATER, mask == 0] = 0.0 if lacks_water else level
    boat = verdicts(Segmenter(1.0), pairs, seed=seed)["boat"]
    assert (boat.status, boat.test) == ("alert", "worst backgrounds") and boat.reliance > 0.9


def test_the_default_dtype_does_not_change_a_verdict():
    net, pairs = Detector(0.6), boxed(scenes())
    torch.set_default_dtype(torch.float64)
    try:
        assert verdicts(net, pairs)["boat"].reliance == pytest.approx(0.6, abs=0.01)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("reliance", [0.0, 1.0])
@pytest.mark.parametrize("seed", range(3))
def test_a_common_cue_is_found_for_a_class_that_any_background_can_lose(seed, reliance):
    """The boat is missed in a third of all images, by a lottery of their pixels."""
    pairs = scenes(400)
    for number, (image, mask) in enumerate(pairs[1::2]):
        image[WATER, mask == 0] = float(number % 10 > 0)

    def boat(boat, water):
        is_lucky = (1e3 * (boat + water).double().sum((2, 3), keepdim=True)) % 1 > 1 / 3
        return boat * is_lucky * (1 - reliance + reliance * water.amax((2, 3), keepdim=True))

    found = verdicts(seeing(boat), pairs, seed=seed)["boat"]
    assert (found.status == "alert") == bool(reliance)
    assert not reliance or (found.test == "worst backgrounds" and found.reliance > 0.75)


@pytest.mark.parametrize("seed", [5, 6])
def test_the_search_goes_on_while_only_foreign_donors_lose_every_object(seed):
    """One other image in 15 lacks the cue, which is too small for a thumbnail to show."""
    pairs, chance = scenes(600), torch.Generator().manual_seed(seed)
    for number, (image, _) in enumerate(pairs):
        image[WATER] = 0.3 * torch.rand((), generator=chance)
        image[WATER, [0, 0, -1, -1], [0, -1, 0, -1]] += 0.7 * float(number % 30 != 1)

    def boat(boat, water):
        is_lucky = (1e3 * (boat + water).double().sum((2, 3), keepdim=True)) % 1 > 1 / 6
        return boat * is_lucky * (water.amax((2, 3), keepdim=True) > 0.5)

    assert verdicts(seeing(boat), pairs, seed=seed)["boat"].status in ("alert", "undecided")


@pytest.mark.parametrize("confusion", [0, 0.33])
def test_a_boxed_class_is_not_clean_if_what_clings_to_other_classes_misleads_it(confusion):
    """Cars have foam between their arms, which lies within their boxes."""
    pairs, rows, columns = [], *torch.meshgrid(torch.arange(48), torch.arange(48), indexing="ij")
    chance = torch.Generator().manual_seed(0)
    for number in range(60):
        down, across = torch.randint(16, 32, (2,), generator=chance)
        distance = (rows - down).abs(), (columns - across).abs()
        cross = (torch.minimum(*distance) <= 1) & (torch.maximum(*distance) <= 12)
        image = 0.002 * torch.rand(4, 48, 48, generator=chance)
        image[number % 2, cross] = 1
        if number % 2:
            image[WATER] += (max_pool2d(cross[None].float(), 3, 1, 1)[0] > 0) & ~cross
        pairs.append((image, cross * (BOAT, CAR)[number % 2]))

    def boat(boat, foam):
        beside = (foam * (max_pool2d(boat, 3, 1, 1) > 0.5)).sum((2, 3), keepdim=True)
        return boat * (1 - confusion * (beside > 30))

    found = verdicts(seeing(boat, Detector), boxed(pairs))["boat"]
    assert found.status == ("alert" if confusion else "clean")
    assert found.reliance == pytest.approx(confusion, abs=0.05)


@pytest.mark.parametrize(("least_water", "status"), [(0.75, "clean"), (0.55, "undecided")])
def test_weak_controls_do_not_hide_a_loss_on_a_few_foreign_images(least_water, status):
    """One image in eight has less water: 0.75 among the boats', and ``least_water`` elsewhere."""
    pairs = scenes(400)
    for number, (image, mask) in enumerate(pairs):
        image[WATER, mask == 0] = {0: 0.75, 1: least_water}.get(number % 16, 1.0)
    boat = verdicts(Segmenter(1.0), pairs)["boat"]
    assert boat.status == status
    assert status == "clean" or "of its original score on a few backgrounds" in boat.reason
