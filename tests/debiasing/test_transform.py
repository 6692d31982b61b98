"""Each pixel's colour gives its class away, so the labels of a new image can be checked from it."""

import copy

import pytest
import torch
from torch.nn.functional import one_hot
from torch.utils._pytree import tree_leaves
from torchvision import tv_tensors
from torchvision.ops import box_convert, box_iou, masks_to_boxes

import conceptwatch as cw
from benchmarks.counts import Reads
from tests.bias.worlds import BOAT, CAR, CHANNELS, DOG, boxed, scenes

PAIRS = scenes(16, size=lambda number: (32, 40))
IMAGES, MASKS = map(torch.stack, zip(*PAIRS, strict=True))
TARGETS = [target for _, target in boxed(PAIRS)]
SCALE = torch.tensor([40, 32, 40, 32])


def seen(images):
    """The labels, from the pixels."""
    return sum(label * (images[:, CHANNELS[label]] > 0.5) for label in (BOAT, CAR, DOG))


def treated(batch, num_classes=4, steps=6, **options):
    debias, kept = cw.DebiasingTransform({BOAT: 0.5}, num_classes, **options), copy.deepcopy(batch)
    batches = [debias(batch) for _ in range(steps)]
    for given, old in zip(tree_leaves(batch), tree_leaves(kept), strict=True):
        assert torch.equal(given, old) if isinstance(old, torch.Tensor) else given == old
    return batches


MASK_FORMS = {
    "indices": (lambda m: m, lambda m: m),
    "bytes with a channel": (lambda m: m[:, None].byte(), lambda m: m[:, 0]),
    "one-hot": (lambda m: one_hot(m, 4).permute(0, 3, 1, 2).float(), lambda m: m.argmax(1)),
    "tv_tensors": (tv_tensors.Mask, lambda m: m),
    "list": (list, torch.stack),
}


@pytest.mark.parametrize("form", MASK_FORMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_masks_fit_the_new_pixels(form, dtype):
    write, read = MASK_FORMS[form]
    given = write(MASKS)
    for batch in treated({"image": IMAGES.to(dtype), "mask": given, "name": ["a.png"] * 16}):
        assert type(batch["mask"]) is type(given) and batch["image"].dtype == dtype
        assert (batch["image"] != IMAGES.to(dtype)).flatten(1).any(1).sum() == 8
        assert (read(batch["mask"]) != seen(batch["image"])).float().mean() < 0.002


def test_the_class_and_its_surroundings_come_apart_both_ways():
    images, masks = map(torch.cat, zip(*treated((IMAGES, MASKS), steps=12), strict=True))
    has_boat = (masks == BOAT).flatten(1).any(1)
    has_water = images[:, CHANNELS["water"]].mean((1, 2)) > 0.5
    assert (has_boat & ~has_water).sum() >= 30 and (~has_boat & has_water).sum() >= 20


def _yolo(targets):
    boxes = torch.cat([each["boxes"] for each in targets])
    return {
        "img": IMAGES,
        "batch_idx": torch.arange(16.0),
        "cls": torch.cat([each["labels"] for each in targets])[:, None].float(),
        "bboxes": box_convert(boxes, "xyxy", "cxcywh") / SCALE,
    }


def _corners(boxes):
    return box_convert(boxes * SCALE, "cxcywh", "xyxy")


def _rows(images, owners, labels, boxes):
    return [(i, labels[owners == n], _corners(boxes[owners == n])) for n, i in enumerate(images)]


BOX_FORMS = {
    "torchvision": (
        (list(IMAGES), TARGETS),
        lambda b: [(i, t["labels"], t["boxes"]) for i, t in zip(*b, strict=True)],
    ),
    "Hugging Face": (
        {
            "pixel_values": IMAGES,
            "labels": [
                {"class_labels": labels.long(), "boxes": box[None]}
                for labels, box in zip(_yolo(TARGETS)["cls"], _yolo(TARGETS)["bboxes"], strict=True)
            ],
        },
        lambda b: [
            (i, t["class_labels"], _corners(t["boxes"])) for i, t in zip(*b.values(), strict=True)
        ],
    ),
    "ultralytics": (
        _yolo(TARGETS),
        lambda b: _rows(b["img"], b["batch_idx"], b["cls"][:, 0], b["bboxes"]),
    ),
    "rows": (
        (IMAGES, torch.column_stack([*_yolo(TARGETS).values()][1:])),
        lambda b: _rows(b[0], b[1][:, 0], b[1][:, 1], b[1][:, 2:]),
    ),
    "TorchGeo": (
        {
            "image": IMAGES,
            "label": [each["labels"] for each in TARGETS],
            "bbox_xyxy": [each["boxes"] for each in TARGETS],
        },
        lambda b: zip(*b.values(), strict=True),
    ),
}


@pytest.mark.parametrize("form", BOX_FORMS)
def test_boxes_fit_the_new_pixels(form):
    batch, read = BOX_FORMS[form]
    triples = [each for new in treated(batch, None) for each in read(new)]
    assert any(len(labels) != 1 for _, labels, _ in triples)
    for image, labels, boxes in triples:
        [mask] = seen(image[None])
        visible = [label for label in (BOAT, CAR) if (mask == label).sum() > 4]
        assert sorted(labels.tolist()) == visible
        for label, box in zip(labels, boxes, strict=True):
            true = masks_to_boxes(mask[None] == label) + torch.tensor([0, 0, 1, 1])
            assert box_iou(box[None], true) > 0.5


def test_instance_masks_follow_their_boxes():
    pairs = zip(TARGETS, MASKS, strict=True)
    targets = [own | {"masks": mask[None] > 0, "area": torch.ones(1)} for own, mask in pairs]
    for images, written in treated((list(IMAGES), targets), None):
        masks = [(own["masks"] * own["labels"][:, None, None]).sum(0) for own in written]
        assert (torch.stack(masks) != seen(torch.stack(images))).float().mean() < 0.002
        assert all(len({len(column) for column in own.values()}) == 1 for own in written)


def test_images_of_several_sizes_keep_theirs():
    pairs = boxed(scenes(16, size=lambda number: (24 + 8 * (number % 3), 32)))
    given = [image for image, _ in pairs]
    for images, _ in treated((given, [target for _, target in pairs]), None):
        assert [image.shape for image in images] == [image.shape for image in given]


def test_unlabelled_pixels_stay_unlabelled():
    masks = MASKS.clone()
    masks[:, -3:] = 255
    for _, written in treated((IMAGES, masks)):
        assert (written[:, -3:] != 0).all() and set(written.unique().tolist()) <= {0, 1, 2, 255}


@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        ({"image": IMAGES, "mask": MASKS, "depth": IMAGES[:, :1]}, "depth"),
        ({"image": IMAGES, "mask": MASKS, "half": MASKS[:, ::2, ::2]}, "half"),
        ({"image": IMAGES, "mask": MASKS, "has_boat": torch.ones(16)}, "has_boat"),
        ((IMAGES, [each | {"names": ["boat"]} for each in TARGETS]), "names"),
        ((IMAGES, [each | {"keypoints": torch.ones(1, 5, 3)} for each in TARGETS]), "keypoints"),
        (_yolo(TARGETS) | {"keypoints": torch.ones(16, 5, 3)}, "keypoints"),
    ],
)
def test_what_would_not_fit_a_new_image_is_refused(batch, cause):
    with pytest.raises(cw.SetupError, match=f"{cause}.*leave ContextDebiasing out"):
        cw.DebiasingTransform([BOAT], 4)(batch)


def test_a_value_that_is_as_long_as_some_images_boxes_is_no_label():
    pairs = boxed(scenes(16, dogs=5))
    targets = [own | {"centre": torch.ones(2)} for _, own in pairs]
    assert len(treated(([image for image, _ in pairs], targets), None)) == 6


@pytest.mark.parametrize(("classes", "masks"), [([7], MASKS), (["boat"], MASKS), (1, MASKS / 255)])
def test_wrong_classes_or_masks_are_an_error(classes, masks):
    with pytest.raises(cw.SetupError, match="class"):
        cw.DebiasingTransform(classes, 4)((IMAGES, masks))


def test_bytes_do_not_wrap_around():
    images = (255 * IMAGES.clamp(0, 1)).byte()
    for new, masks in treated((images, MASKS)):
        assert (masks != seen(new / 255)).float().mean() < 0.002


def test_a_pasted_object_keeps_all_its_classes():
    planes = torch.stack([MASKS == CAR, MASKS == BOAT, MASKS > 0], 1).float()
    for _, masks in treated((IMAGES, planes), 3, task=cw.Segmentation(multilabel=True)):
        assert torch.equal(masks[:, 2], masks[:, :2].amax(1))


def test_only_the_seed_decides():
    first = treated((IMAGES, MASKS))[-1][0]
    state = torch.manual_seed(5).get_state()
    assert torch.equal(treated((IMAGES, MASKS))[-1][0], first)
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(treated((IMAGES, MASKS), seed=1)[-1][0], first)


@pytest.mark.parametrize("targets", [MASKS, TARGETS], ids=["masks", "boxes"])
def test_most_steps_read_nothing_from_the_device(targets):
    debias, counts = cw.DebiasingTransform({BOAT: 0.5}, 4), []
    with Reads(torch.nn.Identity(), IMAGES, targets) as reads:
        for _ in range(24):
            before = reads.count
            assert debias((IMAGES, targets))[0] is not IMAGES
            counts.append(reads.count - before)
    assert counts[4:].count(0) == 15


def test_the_store_keeps_to_its_memory():
    debias = cw.DebiasingTransform([BOAT], 4, memory_gb=10.5 * IMAGES[0].nbytes / 1e9)
    for _ in range(4):
        debias((IMAGES, MASKS))
    store = debias._store
    assert len({*store._donors, *store._with_class[BOAT]}) == 10
