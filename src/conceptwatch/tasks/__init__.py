"""A user's batch → ``Batch``, and a model's output → predictions and scores."""

from .base import Match, Task
from .batch import Annotation, Batch
from .detection import Detection
from .prediction import Prediction
from .rle import Mask
from .segmentation import Segmentation

__all__ = [
    "Annotation",
    "Batch",
    "Detection",
    "Mask",
    "Match",
    "Prediction",
    "Segmentation",
    "Task",
]
