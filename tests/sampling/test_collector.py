"""One bad image is left out and named. A wrong format is not taken for bad images."""

import pytest
import torch
from torch.utils.data import DataLoader

import conceptwatch as cw
from tests.bias.worlds import NAMES, Detector, Segmenter, Watched, batches, boxed, scenes
from tests.callbacks.training import (
    FIGURES,
    all_monitors,
    assert_same_figures,
    logged,
    trainer_with,
)


def nan_pixel(image, mask):
    image[1, 2, 3] = torch.nan


def unknown_classes(image, mask):
    mask[0, :2] = torch.tensor([17, 18])


@pytest.mark.parametrize("spoil", [nan_pixel, unknown_classes])
@pytest.mark.parametrize("place", [0, 19])
def test_one_bad_image_is_left_out_and_named(spoil, place, capsys):
    def figures(pairs):
        trainer = trainer_with(*all_monitors(layers="concepts"))
        trainer.validate(Watched(Segmenter()), batches(pairs), verbose=False)
        return logged(trainer, FIGURES)

    pairs = [(*pair, f"tile-{number}.png") for number, pair in enumerate(scenes(41))]
    spoil(*pairs[place][:2])
    with_it = figures(pairs)
    line = f"left out image {place % 8} of batch {place // 8} (tile-{place}.png): "
    assert line in capsys.readouterr().out and with_it["bias/alerts"] == 1
    assert_same_figures(with_it, figures(pairs[:place] + pairs[place + 1 :]))


def test_boxes_in_a_wrong_format_give_no_verdict_from_the_images_that_look_right():
    pairs = boxed(scenes(60))
    for _, target in pairs[20:30]:
        target["boxes"][:, 2:] -= target["boxes"][:, :2]
    with pytest.raises(cw.SetupError, match=r"of 60 images cannot be read.*'xywh'"):
        cw.audit(Detector(), batches(pairs), concepts=False)


def test_a_class_with_no_name_after_the_first_batch_goes_by_its_label():
    pairs = boxed(scenes(60, dogs=1))[::-1]
    names = [verdict.name for verdict in cw.audit(Detector(), batches(pairs), NAMES[:3]).verdicts]
    assert names == ["boat", "car", "class 3"]


def test_a_loader_with_no_usable_image():
    with pytest.raises(RuntimeError, match="no usable images"):
        cw.audit(Segmenter(), [])
    images, masks = next(iter(batches(scenes(8))))
    with pytest.raises(RuntimeError, match=r"no usable images.*NaN or infinite pixels"):
        cw.audit(Segmenter(), [(images * torch.nan, masks)])


def test_a_bad_image_that_is_the_whole_first_batch_is_left_out_too():
    pairs = scenes(41)
    unknown_classes(*pairs[0])
    result = cw.audit(Segmenter(), DataLoader(pairs), concepts=False)
    assert result.alerts and "left out image 0 of batch 0" in result.notes[0]
    unknown_classes(*pairs[1])
    with pytest.raises(cw.SetupError, match=r"A mask holds \[17, 18\]"):
        cw.audit(Segmenter(), DataLoader(pairs), concepts=False)
