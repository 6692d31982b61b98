import pytest
import torch

import conceptwatch as cw
from conceptwatch.bias.cutouts import paste
from conceptwatch.bias.outlines import estimate_outlines
from conceptwatch.bias.pasting import paste_objects
from conceptwatch.bias.pixels import covering_shift, fill_smoothly, inpaint, resize_onto
from conceptwatch.bias.replacing import replace_regions
from conceptwatch.bias.swaps import SwapSpec
from conceptwatch.tasks import Batch, Mask

PASTE = SwapSpec("background", b"", b"", b"")
NEIGHBOUR = SwapSpec("neighbour", b"", b"", b"", neighbour=2, spared={1})


def photo(shade, *objects, size=(32, 40), inside=None):
    """A batch of one image. ``objects`` are (label, shade, top, left, side)."""
    image, task = torch.full((1, *size), shade), cw.Detection()
    for _, own, top, left, side in objects:
        image[:, top : top + side, left : left + side] = own
    boxes = [[left, top, left + side, top + side] for _, _, top, left, side in objects]
    images = image[None] if inside is None else {"pixel_values": [image], "pixel_mask": [inside]}
    target = {"boxes": boxes, "labels": [each[0] for each in objects]}
    return task.annotate(task.parse(images, [target]), None)


def joined(ones):
    return Batch([one.images[0] for one in ones], [one.annotations[0] for one in ones])


def somewhere(label, shade):
    side = int(torch.randint(3, 14, ()))
    return label, shade, int(torch.randint(33 - side, ())), int(torch.randint(41 - side, ())), side


def test_the_object_arrives_whole_and_nothing_is_left_of_the_donors_own():
    kinds = ((0.1, 1, 0.9), (0.2, 1, 0.7), (0.3, 2, 0.8))
    sources, *donors = (
        joined([photo(ground, somewhere(label, shade)) for _ in range(20)])
        for ground, label, shade in kinds
    )
    swapped = paste_objects([PASTE] * 20, sources, *donors)
    assert (
        swapped.control.annotations[0].boxes.tolist()
        == swapped.foreign.annotations[0].boxes.tolist()
    )
    for side, shade in zip((swapped.control, swapped.foreign), (0.2, 0.3), strict=True):
        for place, (image, moved) in enumerate(zip(side.images, side.annotations, strict=True)):
            region, area = moved.region(0).to_tensor(), sources.annotations[place].areas[0]
            left, top, right, bottom = moved.boxes[0].astype(int)
            assert region.sum() == area == region[top:bottom, left:right].sum()
            assert (image[0, region] == 0.9).all()
            assert (moved.region(0) & donors[0].annotations[place].region(0)).area
            torch.testing.assert_close(image[0], torch.where(region, 0.9, shade))


def test_a_swap_does_not_depend_on_the_others_in_its_batch():
    triple = [joined([photo(0.0, somewhere(k, 1.0)) for _ in range(5)]) for k in (1, 1, 2)]
    for batch in triple:
        for image in batch.images:
            image += torch.rand_like(image)
    together = paste_objects([PASTE] * 5, *triple)
    for place in range(5):
        alone = paste_objects([PASTE], *(batch[place] for batch in triple))
        torch.testing.assert_close(alone.foreign.images[0], together.foreign.images[place])


def test_a_neighbour_alone_is_replaced():
    source = photo(0.1, (1, 0.9, 4, 4, 6), (2, 0.5, 6, 8, 10))
    control = photo(0.2, (2, 0.6, 20, 25, 5))
    foreign = photo(0.3, (1, 0.8, 6, 8, 10), (2, 0.7, 0, 0, 5))
    swapped = replace_regions([NEIGHBOUR], source, control, foreign)
    hole = (source.annotations[0].region(1) - source.annotations[0].region(0)).to_tensor()
    torch.testing.assert_close(swapped.control.images, torch.where(hole, 0.6, source.stacked()))
    torch.testing.assert_close(swapped.foreign.images, torch.where(hole, 0.3, source.stacked()))
    only_neighbour = photo(0.3, (2, 0.7, 0, 0, 40))
    assert swapped.possible == [True]
    assert replace_regions([NEIGHBOUR], source, control, only_neighbour).possible == [False]


def test_padding_is_neither_taken_from_a_donor_nor_painted_over():
    narrow, short = torch.ones(32, 40, dtype=torch.bool), torch.ones(50, 20, dtype=torch.bool)
    narrow[:, 30:], short[25:] = False, False
    source = photo(0.1, inside=narrow)
    donor = photo(0.4, (1, 0.4, 0, 0, 10), size=(50, 20), inside=short)
    source.images[0][:, ~narrow], donor.images[0][:, ~short] = -1, -2
    resized = resize_onto(donor, source.stacked(), source.annotations)
    torch.testing.assert_close(resized, torch.where(narrow, 0.4, source.stacked()))
    assert donor.annotations[0].resized_to(source.annotations[0]).areas[0] == 13 * 15


def test_an_inpainted_hole_keeps_the_texture():
    stripes = (torch.arange(32) % 2).float().expand(1, 1, 32, 32)
    hole = Mask.from_bounds((10, 10, 16, 16), (32, 32))
    result = inpaint(stripes.where(~hole.to_tensor(), 9), [hole], [Mask.full((32, 32))])
    assert result[..., hole.to_tensor()].std() > 0.4 and result.max() < 2


def test_filling_and_shifting():
    known, images = torch.rand(1, 1, 13, 21) < 0.1, torch.rand(1, 2, 13, 21)
    filled = fill_smoothly(images, known)
    assert torch.equal(filled * known, images * known) and 0 < filled.min() < filled.max() < 1
    hole, wanted = (Mask.from_bounds(b, (32, 40)) for b in ((30, 2, 36, 8), (3, 20, 9, 26)))
    assert wanted.shift(*covering_shift(hole, wanted)).bbox == hole.bbox


@pytest.mark.parametrize("seed", range(5))
def test_an_estimated_outline_is_the_ellipse_and_not_its_box(seed):
    torch.manual_seed(seed)
    rows, columns = torch.meshgrid(torch.arange(60), torch.arange(80), indexing="ij")
    down, across = (int(torch.randint(8, 20, ())) for _ in range(2))
    shape = ((rows - 29.5) / down) ** 2 + ((columns - 39.5) / across) ** 2 < 1
    ground = 0.3 + 0.05 * torch.randn(3, 60, 80)
    image = torch.where(shape, ground + torch.tensor([0.5, 0.1, -0.2])[:, None, None], ground)
    task, box = cw.Detection(), [40 - across, 30 - down, 40 + across, 30 + down]
    [own] = task.annotate(
        task.parse(image[None], [{"boxes": [box], "labels": [1]}]), None
    ).annotations
    (found, inner), (uncut, _) = estimate_outlines(Batch([image, ground], [own, own]), [0, 0])
    assert not (inner - found).area
    found = found.to_tensor()
    assert (found & shape).sum() / (found | shape).sum() > 0.92
    # An object that looks like its ground is not cut up.
    assert uncut.area == own.areas[0]


@pytest.mark.parametrize(("green_rows", "is_kept"), [(30, True), (80, False)])
def test_a_rings_inside_is_surely_its_own_unless_the_ground_shows_through(green_rows, is_kept):
    torch.manual_seed(0)
    rows, columns = torch.meshgrid(torch.arange(80), torch.arange(80), indexing="ij")
    radius = torch.hypot(rows - 39.5, columns - 39.5)
    is_red = (radius >= 19) & (radius < 24)
    is_green = ((rows < green_rows) | (radius < 19)) & ~is_red
    image = torch.stack([is_red, is_green, ~is_red & ~is_green]) + 0.02 * torch.randn(3, 80, 80)
    task, targets = cw.Detection(), [{"boxes": [[16, 16, 64, 64]], "labels": [1]}]
    [(_, sure)] = estimate_outlines(task.annotate(task.parse(image[None], targets), None), [0])
    assert sure.to_tensor()[radius < 14].unique().tolist() == [is_kept]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_a_slanted_bridge_leaves_its_water_behind_though_that_is_rare_around_it(seed, mirrored):
    torch.manual_seed(seed)
    rows, columns = torch.meshgrid(torch.arange(80), torch.arange(80), indexing="ij")
    box = (torch.minimum(rows, columns) >= 20) & (torch.maximum(rows, columns) < 60)
    columns = columns.flip(1) if mirrored else columns
    river = (rows + columns - 79).abs() < 30
    bridge = ((rows - columns).abs() < 6) & box
    water, land, road = torch.tensor([[0.1, 0.2, 0.3], [0.4, 0.6, 0.2], [0.6, 0.6, 0.6]])
    image = torch.where(bridge[..., None], road, torch.where(river[..., None], water, land))
    image = (image + 0.03 * torch.randn(80, 80, 3)).permute(2, 0, 1)
    task, target = cw.Detection(), {"boxes": [[20, 20, 60, 60]], "labels": [1]}
    batch = task.annotate(task.parse(image[None], [target]), None)
    with torch.autocast("cpu", enabled=seed == 0):
        [(found, _)] = estimate_outlines(batch, [0])
    found = found.to_tensor()
    assert found[bridge].float().mean() > 0.9 and found[box & ~bridge].float().mean() < 0.15


def test_a_paste_keeps_the_softness_of_the_edge_and_none_of_the_old_ground():
    region = Mask.from_bounds((4, 4, 8, 8), (12, 12))
    opacity = 0.3 * region.dilate(1).to_tensor() + 0.7 * region.to_tensor()
    colour, old, new = torch.eye(3)[..., None, None]
    background = new.expand(3, 12, 12).clone()
    paste(old.lerp(colour, opacity), region, (1, -2), background)
    torch.testing.assert_close(background, new.lerp(colour, opacity.roll((1, -2), (0, 1))))
