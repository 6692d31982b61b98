"""``swap_backgrounds``: the bias test's intervention for one batch, without Lightning."""

from __future__ import annotations

from contextlib import closing
from dataclasses import fields
from typing import Any

from torch import nn

from ..distributed import Ranks
from ..errors import SetupError
from ..functional.reliance import SwapScores
from ..isolation import isolated
from ..model import read_inputs
from ..sampling.collector import MEMORY_GB
from ..sampling.fingerprint import fingerprints
from ..sampling.sampler import Sampler
from ..sampling.store import ImageStore
from ..tasks import Task
from ..tasks.numbering import MaskValues
from .donors import Donors
from .swapper import Swapper


def swap_backgrounds(
    model: nn.Module, images: Any, targets: Any, *, task: Task | None = None, seed: int = 0
) -> SwapScores:
    """Paste each object on two other images of the batch, and score it there.

    The control has the object's class too, and the foreign image lacks it. An object is left out
    if the model does not detect it, or if the batch has no such two images. So use large, mixed
    batches. The model runs in evaluation mode under the caller's autocast, and is left as it was.

    Args:
        model: a segmentation or detection model, unedited.
        images: N × channels × height × width, or a list of images.
        targets: masks, or one dict an image with ``boxes`` and ``labels``.
        task: a ``Segmentation`` or ``Detection``. By default it follows from the targets.
        seed: decides which donors each object meets.

    Returns:
        What ``ContextReliance.update`` takes, on the images' device.

    Example:
        >>> import torch
        >>> masks = torch.zeros(3, 8, 8, dtype=torch.long)
        >>> masks[:2, 2:5, 2:5] = 1
        >>> images = torch.stack([masks == 0, masks == 1], 1) + 0.1 * torch.rand(3, 2, 8, 8)
        >>> swap_backgrounds(nn.Identity(), images, masks).images
        tensor([0, 1])
    """
    frozen, batch = read_inputs(model, images, targets, task)
    outputs = next(frozen.predict(batch[0], exact=False)).num_classes
    batch = frozen.task.annotate(batch, outputs)
    MaskValues().add(batch.annotations).check(outputs)
    everything = max(len(batch), sum(len(each.labels) for each in batch.annotations))
    with closing(ImageStore(MEMORY_GB)) as store, isolated(batch.device, exact=False):
        sampler = Sampler(everything, store)
        keys = fingerprints(batch)
        if None in keys:
            raise SetupError(f"Image {keys.index(None)} has NaN or infinite pixels. Leave it out.")
        sampler.add([key for key in keys if key], batch)
        places = {key: keys.index(key) for key in keys}
        sample = sampler.sample(batch.device, Ranks())
        swapper, donors = Swapper(frozen, sample), Donors(sample, seed)
        objects = sorted(sample.first_objects(everything), key=lambda o: (places[o.image], o.slot))
        swaps = [swap for each in objects for swap in donors.object_swaps(each)[:1]]
        swapper.score_originals([swap.object for swap in swaps])
        swaps = [swap for swap in swaps if swapper.is_detected(swap.object)]
        swapper.score_swaps(swaps)
    swaps = list(filter(swapper.has_scores, swaps))
    table = swapper.table(swaps, [places[swap.object.image] for swap in swaps])
    return SwapScores(*(getattr(table, each.name).to(batch.device) for each in fields(table)))
