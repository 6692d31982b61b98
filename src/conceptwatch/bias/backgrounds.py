"""The user's own foreign backgrounds: a folder of pictures, or a data set."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn.functional import interpolate
from torch.utils.data import Dataset
from torchvision.transforms.functional import to_tensor

from ..errors import SetupError
from ..sampling import Sample
from ..sampling.colours import Colours
from ..sampling.preparation import Preparation
from ..sampling.sample import ImageInfo, with_appearance
from ..sampling.store import encode
from ..tasks.forms import describe, read_images
from .decision import FEWEST_IMAGES
from .pixels import as_type

Source = str | os.PathLike[str] | Dataset[Any] | Sequence[Any]
_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")


class Backgrounds:
    """Pictures get the images' colour scale. Tensors are taken to be as in the user's batches."""

    def __init__(self, source: Source) -> None:
        self._items: Any = source
        if isinstance(source, str | os.PathLike):
            files = Path(source).expanduser().rglob("[!.]*")
            self._items = sorted(each for each in files if each.suffix.lower() in _SUFFIXES)
        if not hasattr(self._items, "__getitem__") or not hasattr(self._items, "__len__"):
            raise SetupError(
                f"backgrounds must be a folder or a data set with a length, not {describe(source)}."
            )
        if len(self._items) < FEWEST_IMAGES:
            where = f" in {os.fspath(source)!r}" if isinstance(source, str | os.PathLike) else ""
            raise SetupError(
                f"backgrounds has {len(self._items)} images{where}, and needs at least "
                f"{FEWEST_IMAGES} that show none of the classes."
            )

    def check(self, like: Tensor, preparation: Preparation | None) -> None:
        self._image(0, like, Colours(torch.zeros(3), torch.ones(3)), preparation)

    def store(
        self, sample: Sample, most: int, colours: Colours, preparation: Preparation | None
    ) -> list[ImageInfo]:
        """Put up to ``most`` into the sample's store, at the size of its first image."""
        like, found = sample.load(sample.images[:1]).images[0], []
        for place in np.linspace(0, len(self._items) - 1, min(most, len(self._items))).astype(int):
            one = read_images(self._image(int(place), like, colours, preparation)[None])
            key = f"background {place} of {sample.images[0].hex()}".encode()
            item = self._items[place] if isinstance(self._items, list) else None
            name = os.fspath(item) if isinstance(item, str | os.PathLike) else f"background {place}"
            sample.store.write(key, encode(one)[0])
            found += with_appearance([ImageInfo.of(key, one.annotations[0], name=name)], one)
        return found

    def _image(
        self, place: int, like: Tensor, colours: Colours, preparation: Preparation | None
    ) -> Tensor:
        item = self._items[place]
        if isinstance(item, Mapping | list | tuple):
            parts = item.values() if isinstance(item, Mapping) else item
            item = next((each for each in parts if _is_image(each)), item)
        if isinstance(item, str | os.PathLike):
            with Image.open(item) as file:
                item = ImageOps.exif_transpose(file)
        if not _is_image(item):
            raise SetupError(
                f"Background {place} is {describe(item)}, and must be a picture, its path, or a "
                "tensor (C, H, W) like the batches' images."
            )
        if isinstance(item, Image.Image):
            image = colours.invert(_shades(item, is_grey=len(like) == 1))
        else:
            image = item.detach().as_subclass(Tensor).cpu()
            if preparation is not None and len(image) + 1 == len(preparation.colours):
                image = preparation.recolour(image)
        if len(image) != len(like):
            raise SetupError(
                f"Background {place} has {len(image)} channels, and the images have {len(like)}. "
                "Give backgrounds= a data set of tensors like the batches' images."
            )
        resized = interpolate(image[None].float(), like.shape[1:], mode="bilinear", antialias=True)
        return as_type(resized[0], like.dtype)


def _is_image(item: Any) -> bool:
    return isinstance(item, Image.Image) or (isinstance(item, Tensor) and item.ndim == 3)


def _shades(picture: Image.Image, is_grey: bool) -> Tensor:
    """Between 0 and 1. Pillow would clip a 16-bit picture to white."""
    if picture.mode.startswith("I"):
        picture = Image.fromarray((np.array(picture) >> 8).astype(np.uint8))
    shades: Tensor = to_tensor(picture.convert("L" if is_grey else "RGB"))
    return shades
