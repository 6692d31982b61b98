"""What keeps a GPU busy: many images a model call, and few reads from the device."""

import pytest
import torch
from torch.utils.data import DataLoader

import conceptwatch as cw
from benchmarks.counts import Reads
from tests.bias.worlds import Additive, Detector, Watched, boxed, lists, scenes

from .training import trainer_with

WIDE = (4, 128), (128, 4)
MONITORS = {
    "swaps": lambda: cw.ContextBiasMonitor(concepts=False),
    "concepts": lambda: cw.ContextBiasMonitor(swaps=False, objects_per_class=64),
    "faithfulness": lambda: cw.FaithfulnessMonitor(
        layers="concepts", objects=128, objects_per_class=64
    ),
    "maps": lambda: cw.CAMMonitor(layers="features.0"),
}


@pytest.mark.parametrize("name", MONITORS)
@pytest.mark.parametrize("kind", [Additive, Detector])
def test_images_a_call_and_reads_an_image(name, kind):
    net, pairs = kind(), scenes(256)
    net.features = torch.nn.Sequential(*(torch.nn.Conv2d(*ends, 1, bias=False) for ends in WIDE))
    net.features[0].weight.data = torch.eye(4).repeat(32, 1)[..., None, None]
    net.features[1].weight.data = torch.eye(4).repeat(1, 32)[..., None, None] / 32
    pairs = boxed(pairs) if kind is Detector else pairs
    batches = list(DataLoader(pairs, 32, collate_fn=lists if kind is Detector else None))
    with Reads(net, batches) as reads:
        trainer_with(MONITORS[name]()).validate(Watched(net), DataLoader(batches, None))
    # The rest are the trial at the start, and the lone pass with which each record is compared.
    assert sum(images for images in reads.calls if images >= 16) >= 0.8 * reads.images
    assert 0 < reads.count <= reads.images
