"""Hand-built models whose reliance on context is known.

Images have one channel for each of a boat, a car, water and a dog. A car is seen for itself. A boat
keeps only the share ``1 - reliance`` of its score where the image lacks its cue.
"""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision.ops import masks_to_boxes

NAMES = ["background", "boat", "car", "dog"]
BOAT, CAR, DOG = 1, 2, 3
CHANNELS = {BOAT: 0, CAR: 1, "water": 2, DOG: 3}


class Segmenter(nn.Module):
    def __init__(self, reliance=0.6, cue="water"):
        super().__init__()
        self.features = nn.Conv2d(4, 4, 1, bias=False)
        self.features.weight.data = torch.eye(4)[..., None, None]
        self.reliance, self.cue = reliance, CHANNELS[cue]
        # The flat rule on the first layer would hide which channel a concept reads.
        self.concepts = nn.Conv2d(4, 4, 1, bias=False)
        self.concepts.weight.data = torch.eye(4)[..., None, None]

    def probabilities(self, images):
        boat, car, _, dog = (found := self.concepts(self.features(images))).unbind(1)
        cue = found[:, self.cue].amax((1, 2), keepdim=True)
        boat = boat * (1 - self.reliance + self.reliance * cue)
        return 0.9 * torch.stack([boat, car, dog], 1)

    def forward(self, images):
        objects = self.probabilities(images)
        rest = (1 - objects.sum(1, keepdim=True)).clamp(min=0)
        return (torch.cat([rest, objects], 1) + 1e-6).log()


class Additive(Segmenter):
    """The water's concept adds to the boat's logit, so that relevance reaches it."""

    def forward(self, images):
        boat, car, water, dog = self.concepts(self.features(images)).unbind(1)
        boat = (10 - 4 * self.reliance) * boat + 4 * self.reliance * water.mean(
            (1, 2), keepdim=True
        )
        return torch.stack([0 * car + 7, boat, 10 * car, dog], 1)


class Detector(Segmenter):
    def forward(self, images):
        return [self.detect(maps) for maps in self.probabilities(torch.stack(list(images)))]

    def detect(self, maps):
        seen = (maps > 0.01).flatten(1).any(1)
        boxes = masks_to_boxes(maps[seen] > 0.01) + torch.tensor([0, 0, 1, 1], device=maps.device)
        labels = seen.nonzero()[:, 0] + 1
        return {"boxes": boxes, "scores": maps[seen].amax((1, 2)), "labels": labels}


def scenes(count=60, cue="water", size=lambda number: (24, 24), dogs=0):
    """Boats, always with their cue, take turns with cars. The first few may have ``dogs``."""
    chance, pairs = torch.Generator().manual_seed(0), []
    for number in range(count):
        image = 0.002 * torch.rand(4, *size(number), generator=chance)
        mask = torch.zeros(size(number), dtype=torch.long)
        top, left, side = (
            int(torch.randint(*ends, (), generator=chance)) for ends in ((1, 16), (8, 16), (4, 8))
        )
        label = (BOAT, CAR)[number % 2]
        mask[top : top + side, left : left + side] = label
        if (label == BOAT and cue == DOG) or number < dogs:
            mask[top : top + 4, :4] = DOG
        for each in (BOAT, CAR, DOG):
            image[CHANNELS[each], mask == each] = 1
        if label == BOAT and cue == "water":
            image[CHANNELS["water"], mask == 0] = 1
        pairs.append((image, mask))
    return pairs


def boxed(pairs):
    def target(mask):
        labels = mask.unique()[1:]
        boxes = masks_to_boxes(mask == labels[:, None, None]) + torch.tensor([0, 0, 1, 1])
        return {"boxes": boxes, "labels": labels}

    return [(image, target(mask)) for image, mask in pairs]


def lists(pairs):
    return [list(side) for side in zip(*pairs, strict=True)]


def batches(pairs):
    return DataLoader(pairs, 8, collate_fn=lists if isinstance(pairs[0][1], dict) else None)


class Watched(lightning.LightningModule):
    """``reliances`` has the network's reliance in each epoch."""

    def __init__(self, net, reliances=None):
        super().__init__()
        self.net, self.reliances = net, reliances

    def on_train_epoch_start(self):
        self.net.reliance = self.reliances[self.current_epoch]

    def training_step(self, batch):
        return 0 * self.net.features.weight.sum()

    def validation_step(self, batch):
        pass

    def test_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)
