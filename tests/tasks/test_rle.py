"""Every operation on runs against the same on dense masks."""

import pytest
import torch
from torch.nn.functional import avg_pool2d, interpolate, max_pool2d, pad
from torchvision.ops import masks_to_boxes

from conceptwatch.functional.regions import box_region
from conceptwatch.tasks import Mask
from conceptwatch.tasks.rle import decode_masks, encode_masks, encode_values

SIZE = (18, 24)


@pytest.fixture(params=range(12))
def dense(request):
    torch.manual_seed(request.param)
    return torch.rand(2, *SIZE) < torch.tensor([0, 0.01, 0.3, 0.9, 1])[torch.randint(5, (2, 1, 1))]


def same(mask, expected):
    assert torch.equal(mask.to_tensor(), expected) and mask.area == expected.sum()
    assert mask.runs.tolist() == encode_masks(expected[None])[0].runs.tolist()


def test_set_operations(dense):
    (one, other), (a, b) = encode_masks(dense), dense
    assert torch.equal(decode_masks([one, other], "cpu"), dense)
    same(one | other, a | b)
    same(one & other, a & b)
    same(one - other, a & ~b)
    if a.any():
        assert list(one.bbox) == (masks_to_boxes(a[None])[0] + torch.tensor([0, 0, 1, 1])).tolist()


def test_looking_up_pixels_inside_and_outside_of_the_image(dense):
    [mask] = encode_masks(dense[:1])
    pixels = torch.cartesian_prod(*(torch.arange(-3, length + 3) for length in SIZE)).T
    assert mask.contains(pixels.numpy()).tolist() == pad(dense[0], (3,) * 4).flatten().tolist()


def test_shifting_dilating_and_coverage(dense):
    [mask], plane = encode_masks(dense[:1]), dense[0]
    for down, right in ((3, -5), (-7, 2), (18, 0)):
        same(mask.shift(down, right), pad(plane, (right, -right, down, -down)))
    for radius in (1, 2, 5, 11):
        pooled = max_pool2d(plane[None].float(), 2 * radius + 1, 1, radius)[0]
        same(mask.dilate(radius), pooled.bool())
    expected = avg_pool2d(plane[None].double(), (3, 4))[0].numpy()
    assert mask.coverage((6, 6)) == pytest.approx(expected)


@pytest.mark.parametrize("size", [(7, 11), (18, 24), (41, 67)])
def test_resizing_is_nearest_neighbour(dense, size):
    [mask] = encode_masks(dense[:1])
    expected = interpolate(dense[None, :1, 2:, 1:].float(), size, mode="nearest-exact")[0, 0].bool()
    resized = mask.resize((1, 2, 24, 18), (0, 0, size[1], size[0]), size)
    # Where a pixel's centre falls on an edge, either neighbour is as near.
    assert (resized.to_tensor() != expected).sum() <= (sum(size) if size[0] % 2 else 0)


def test_runs_of_equal_values():
    plane = torch.randint(3, SIZE).repeat_interleave(2, 1)
    runs, values = encode_values(plane)
    for value in range(3):
        same(Mask((18, 48), runs[values == value]), plane == value)


@pytest.mark.parametrize("seed", range(5))
def test_a_box_has_the_pixels_whose_centres_are_in_it(seed):
    torch.manual_seed(seed)
    starts = 30 * torch.rand(6, 2) - 5
    corners = torch.cat([starts, starts + 1 + 8 * torch.rand(6, 2)], 1)
    centres = torch.cartesian_prod(*map(torch.arange, SIZE)).flip(1)[:, None] + 0.5
    inside = ((centres >= corners[:, :2]) & (centres <= corners[:, 2:])).all(2).any(1)
    assert torch.equal(box_region(corners, SIZE), inside.view(SIZE))
