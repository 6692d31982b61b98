"""The conventions of the libraries that people train with, one in each file."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from .base import Library
from .huggingface import HuggingFace
from .rfdetr import RFDETR
from .torchgeo import TorchGeo
from .torchvision import Torchvision
from .ultralytics import Ultralytics

Answer = TypeVar("Answer")

LIBRARIES = (Ultralytics(), HuggingFace(), RFDETR(), TorchGeo(), Torchvision())


def ask_libraries(question: Callable[[Library], Answer | None]) -> Answer | None:
    """The first answer that is not None."""
    return next((answer for answer in map(question, LIBRARIES) if answer is not None), None)
