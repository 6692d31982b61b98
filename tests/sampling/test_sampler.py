import random
from collections import Counter

import pytest
import torch

import conceptwatch as cw
from conceptwatch.distributed import Ranks
from conceptwatch.sampling.fingerprint import fingerprints
from conceptwatch.sampling.sampler import Sampler
from conceptwatch.sampling.store import ImageStore
from conceptwatch.tasks.forms import read_images

CPU = torch.device("cpu")


def offer(labels, image=None):
    task, image = cw.Detection(), torch.rand(1, 2, 2) if image is None else image
    target = {"boxes": torch.tensor([[0.0, 0, 2, 2]] * len(labels)), "labels": torch.tensor(labels)}
    one = task.annotate(task.parse([image], [target]), None)
    return fingerprints(one)[0], one


def offers(count, seed):
    """Class 0 is in nearly every image, and class 3 in few."""
    chance = random.Random(seed)
    weights = (60, 10, 3, 1)
    return [offer(chance.choices(range(4), weights, k=chance.randrange(7))) for _ in range(count)]


def sampled(items, per_class=5):
    sampler = Sampler(per_class, ImageStore(1))
    for key, one in items:
        sampler.add([key], one)
    return sampler.sample(CPU, Ranks())


@pytest.mark.parametrize("seed", range(10))
def test_the_choice_is_that_of_sorting_everything_in_any_order(seed):
    items = offers(120, seed)
    labels = {key: one.annotations[0].labels for key, one in items}
    everything = sorted(
        (own[:slot].count(label), key, slot, label)
        for key, own in labels.items()
        for slot, label in enumerate(own)
    )
    for order in (items, items[::-1] + items, sorted(items)[::-1], sorted(items)):
        sample = sampled(order)
        assert sample.images == sorted(labels)[:5] and len(sample.objects) >= 3
        for label, objects in sample.objects.items():
            assert objects == [each for each in everything if each[3] == label][:5]
            assert (
                sample.lacking[label] == [k for k in sorted(labels) if label not in labels[k]][:5]
            )
        stored = [key for key in labels if sample.store.read(key)]
        assert set(sample.info) <= set(stored) and len(stored) <= len(sample.info) + 5


def test_a_larger_sample_narrows_to_the_smaller():
    items = offers(200, 0)
    small, narrowed = sampled(items, 6), sampled(items, 40).narrowed(6)
    assert (small.objects, small.lacking) == (narrowed.objects, narrowed.lacking)
    assert [*small.info] == [*narrowed.info]


def test_a_crowded_image_does_not_fill_a_class():
    sample = sampled([offer([0] * 9) for _ in range(5)])
    assert Counter(each.image for each in sample.objects[0]) == dict.fromkeys(sample.images, 1)


def test_a_box_outside_its_image_is_no_object():
    task = cw.Detection()
    target = {"boxes": torch.tensor([[5.0, 5, 9, 9]]), "labels": torch.tensor([1])}
    one = task.annotate(task.parse([torch.rand(1, 2, 2)], [target]), None)
    assert sampled([(b"key", one)]).objects == {}


def test_images_with_equal_row_and_column_sums_have_different_fingerprints():
    images = [torch.eye(6)[torch.randperm(6)][None] for _ in range(200)]
    different = {image.numpy().tobytes() for image in images}
    assert len(set(fingerprints(read_images(images)))) == len(different) > 100


def test_a_fingerprint_is_of_the_values_and_absent_for_nan():
    image = torch.rand(3, 5, 7).half()
    forms = [image, image.float(), image.double(), image.float().mT.contiguous().mT]
    assert len(set(fingerprints(read_images(forms)))) == 1
    forms[1][1, 2, 3], forms[2][0, 0, 0] = torch.nan, -torch.inf
    assert [key is None for key in fingerprints(read_images(forms))] == [False, True, True, False]
