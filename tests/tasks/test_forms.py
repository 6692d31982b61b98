import pytest
import torch

import conceptwatch as cw
from conceptwatch.tasks.forms import split_batch

IMAGES, MASKS = torch.zeros(2, 3, 4, 4), torch.zeros(2, 4, 4)
BOXES = [{"boxes": torch.zeros(0, 4), "labels": torch.zeros(0)}] * 2


@pytest.mark.parametrize(
    ("batch", "targets"),
    [
        ((IMAGES, MASKS), MASKS),
        ([IMAGES, MASKS, ["a.png", "b.png"], torch.arange(2)], MASKS),
        ({"mask": MASKS, "image": IMAGES, "label": torch.arange(2)}, MASKS),
        ({"img": IMAGES, "road_map": MASKS, "path": ["a", "b"]}, MASKS),
        ({"pixel_values": IMAGES, "labels": BOXES}, BOXES),
        ((["a", "b"], IMAGES, BOXES), BOXES),
    ],
)
def test_images_and_targets_are_found(batch, targets):
    found = split_batch(batch)
    assert found[0] is IMAGES and found[1] is targets


def test_a_yolo_batch_is_its_own_target():
    batch = {
        "img": IMAGES,
        "bboxes": torch.zeros(0, 4),
        "cls": torch.zeros(0),
        "batch_idx": torch.zeros(0),
    }
    assert split_batch(batch)[1] is batch


@pytest.mark.parametrize(
    "batch",
    [
        IMAGES,
        (IMAGES, MASKS, MASKS),
        {"rgb": IMAGES, "depth": IMAGES},
        {"x": IMAGES, "y": MASKS, "gt": MASKS},
    ],
)
def test_an_ambiguous_batch_is_shown_with_the_fix(batch):
    with pytest.raises(cw.SetupError, match=r"float32\[2, 3, 4, 4\].*batch=lambda"):
        split_batch(batch)


@pytest.mark.parametrize("key", ["mask", "annotated"])
def test_two_tensors_under_unusual_keys_are_told_by_their_types(key):
    images, masks = split_batch({key: MASKS, "rgb": IMAGES, "name": ["a", "b"]})
    assert images is IMAGES and masks is MASKS
