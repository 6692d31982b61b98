import pytest
import torch
from torch.nn.functional import max_pool2d

from conceptwatch.bias.pixels import covering_shift, grown, healed, shifted, smoothly_filled
from conceptwatch.bias.swaps import Photo, swap_background, swap_neighbour
from conceptwatch.tasks import Target


def photo(shade, *objects, size=(32, 40)):
    """``objects`` are (label, shade, top, left, side)."""
    image, targets, inside = torch.full((1, *size), shade), {}, torch.ones(size, dtype=torch.bool)
    for slot, (label, own, top, left, side) in enumerate(objects):
        region = torch.zeros_like(inside)
        region[top : top + side, left : left + side] = True
        image[:, region] = own
        corners = torch.tensor([left, top, left + side, top + side]).float()
        targets[slot] = Target(slot, label, region, inside, corners)
    return Photo(image, targets, inside)


@pytest.mark.parametrize("seed", range(20))
def test_the_object_arrives_whole_and_nothing_is_left_of_the_donors_own(seed):
    torch.manual_seed(seed)

    def somewhere(label, shade):
        side = int(torch.randint(3, 14, ()))
        return (
            label,
            shade,
            int(torch.randint(33 - side, ())),
            int(torch.randint(41 - side, ())),
            side,
        )

    source = photo(0.1, somewhere(1, 0.9))
    control, foreign = photo(0.2, somewhere(1, 0.7)), photo(0.3, somewhere(2, 0.8))
    swap = swap_background(source, source.targets[0], control, 0, foreign)
    ratio = foreign.targets[0].region.sum() / source.targets[0].region.sum()
    for side, shade, donor in zip(swap, (0.2, 0.3), (control, foreign), strict=True):
        moved = side.targets[0]
        left, top, right, bottom = moved.corners.long()
        assert moved.region.sum() == source.targets[0].region.sum()
        assert (
            moved.region[top:bottom, left:right].all()
            and (side.image[0, moved.region] == 0.9).all()
        )
        if donor is control or 1 / 4 <= ratio <= 4:
            assert (moved.region & donor.targets[0].region).any()
            torch.testing.assert_close(side.image[0], torch.where(moved.region, 0.9, shade))


def test_a_neighbour_alone_is_replaced():
    source = photo(0.1, (1, 0.9, 4, 4, 6), (2, 0.5, 6, 8, 10))
    control, foreign = (
        photo(0.2, (2, 0.6, 20, 25, 5)),
        photo(0.3, (1, 0.8, 6, 8, 10), (2, 0.7, 0, 0, 5)),
    )
    swap = swap_neighbour(source, 2, {1}, control, foreign)
    hole = source.targets[1].region & ~source.targets[0].region
    torch.testing.assert_close(swap.control.image, torch.where(hole, 0.6, source.image))
    torch.testing.assert_close(swap.foreign.image, torch.where(hole, 0.3, source.image))
    assert swap_neighbour(source, 2, {1}, control, photo(0.3, (2, 0.7, 0, 0, 40))) is None


def test_padding_is_neither_taken_from_a_donor_nor_painted_over():
    source, donor = photo(0.1), photo(0.4, (1, 0.4, 0, 0, 10), size=(50, 20))
    source.inside[:, 30:], source.image[..., 30:] = False, -1
    donor.inside[25:], donor.image[:, 25:] = False, -2
    fitted = donor.fitted_to(source)
    torch.testing.assert_close(fitted.image, torch.where(source.inside, 0.4, source.image))
    assert fitted.targets[0].region.sum() == 13 * 15


def test_a_healed_hole_keeps_the_texture():
    stripes = (torch.arange(32) % 2).float().expand(1, 32, 32)
    hole = torch.zeros(32, 32, dtype=torch.bool)
    hole[10:16, 10:16] = True
    result = healed(stripes.where(~hole, 9), hole, torch.ones_like(hole))
    assert result[:, hole].std() > 0.4 and result.max() < 2


def test_filling_and_shifting():
    known = torch.rand(13, 21) < 0.1
    image = torch.rand(2, 13, 21)
    filled = smoothly_filled(image, known)
    assert torch.equal(filled[:, known], image[:, known]) and 0 < filled.min() < filled.max() < 1
    hole, wanted = (photo(0.0, (1, 1, *place, 6)).targets[0].region for place in ((2, 30), (20, 3)))
    assert torch.equal(shifted(wanted, *covering_shift(hole, wanted)), hole)


@pytest.mark.parametrize("radius", range(1, 12))
def test_growing_is_max_pooling(radius):
    mask = torch.rand(37, 50) < 0.003
    mask[0, -1] = True
    pooled = max_pool2d(mask[None].float(), 2 * radius + 1, 1, radius)[0]
    assert torch.equal(grown(mask, radius / 50), pooled.bool())
