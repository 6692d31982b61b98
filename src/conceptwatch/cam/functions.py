"""Class activation maps for a batch of images, without Lightning."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import SetupError
from ..isolation import full_precision
from ..model import FrozenModel
from ..network import Layers
from ..tasks import Detection, Task
from ..tasks.forms import read_images
from ..tasks.infer import check_task, task_of_output
from .default_layers import default_layers
from .inputs import CamSettings
from .methods import MethodName, check_label, compute_maps, read_methods

Cams = Tensor | list[Tensor]


def compute(
    model: nn.Module,
    images: Any,
    methods: MethodName | Sequence[MethodName],
    layers: Layers = None,
    *,
    label: int | None = None,
    channels: int | None = None,
    variance: float = 0.7,
    batch_size: int | None = None,
    task: Task | None = None,
) -> dict[str, Cams]:
    """Several methods at once, which then share their masked images.

    Args:
        model: a detector or, for all methods but Crown-CAM, a segmentation model.
        images: N × channels × height × width, or a list of images.
        methods: some of ``"crown_cam"``, ``"score_cam"``, ``"augmented_score_cam"``,
            ``"eigen_cam"``, ``"grad_cam"`` and ``"lrp"``.
        layers: names from ``named_modules()`` or glob patterns; ``"backbone:1"`` is one level of a
            pyramid. By default a detector's feature pyramid, or else the last maps before the
            class scores.
        label: the class to map. By default all together.
        channels: at most this many maps mask the image, taken evenly from the most distinct half
            (equation 1). By default that whole half for Crown-CAM, and all maps for Score-CAM.
        variance: the σ² of Crown-CAM's equation 4.
        batch_size: how many masked images run together. By default 64, and fewer for large images.
        task: a ``Segmentation`` or ``Detection``. By default it follows from the output.

    Returns:
        For each method, images × height × width in [0, 1]; a list if the sizes differ. A map that
        masked images leave blank gets a ``RuntimeWarning`` with the reason.
    """
    names = read_methods(methods)
    check_label(label)
    check_task(task)
    settings, batch = CamSettings(channels, variance, batch_size), read_images(images)
    if not isinstance(model, nn.Module) or not batch:
        raise SetupError("Give a torch.nn.Module and at least one image.")
    frozen, first = FrozenModel(model, task or Detection(), batch.device), batch[0]
    if task is None:
        frozen.task = frozen.call(
            lambda: task_of_output(model, full_precision(first.stacked()), first)
        )
    layers = default_layers(frozen, first) if layers is None else layers
    labels = [[label if label is None else int(label)]] * len(batch)
    found = compute_maps(frozen, batch, layers, names, labels, settings)
    if None in found:
        raise SetupError(
            f"The model's activations for image {found.index(None)} are NaN or infinite. Check the "
            "image and the weights."
        )
    for place, each in enumerate(filter(None, found)):
        for name, reason in each.blanks[0].items():
            warnings.warn(f"{name} is blank for image {place}: {reason}.", RuntimeWarning, 2)
    cams = {method: [each.maps[method][0] for each in found if each] for method in names}
    is_regular = len({each.size for each in batch.annotations}) == 1
    return {method: torch.stack(maps) if is_regular else maps for method, maps in cams.items()}


def crown_cam(detector: nn.Module, images: Any, layers: Layers = None, **options: Any) -> Cams:
    """Crown-CAM (Marvasti-Zadeh et al., 2023), algorithm 1. The arguments are those of ``compute``.

    Each map counts, pixel by pixel, by the boxes that the detector finds on the image masked with
    it. An image with no detections gives all zeros.
    """
    return compute(detector, images, ["crown_cam"], layers, **options)["crown_cam"]


def score_cam(model: nn.Module, images: Any, layers: Layers = None, **options: Any) -> Cams:
    """Score-CAM: each map counts by how much of the prediction the image masked with it keeps.

    The arguments are those of ``compute``.

    Example:
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 2, 1))
        >>> score_cam(model, torch.rand(2, 3, 16, 24), "1", label=1).shape
        torch.Size([2, 16, 24])
    """
    return compute(model, images, ["score_cam"], layers, **options)["score_cam"]


def augmented_score_cam(
    model: nn.Module, images: Any, layers: Layers = None, **options: Any
) -> Cams:
    """Score-CAM averaged over the image and six turned or moved copies. See ``compute``."""
    return compute(model, images, ["augmented_score_cam"], layers, **options)["augmented_score_cam"]


def eigen_cam(model: nn.Module, images: Any, layers: Layers = None, **options: Any) -> Cams:
    """Eigen-CAM: the maps' first principal component, the same for all classes. See ``compute``."""
    return compute(model, images, ["eigen_cam"], layers, **options)["eigen_cam"]


def grad_cam(model: nn.Module, images: Any, layers: Layers = None, **options: Any) -> Cams:
    """Grad-CAM: each map counts by its mean gradient. See ``compute``."""
    return compute(model, images, ["grad_cam"], layers, **options)["grad_cam"]


def lrp(model: nn.Module, images: Any, layers: Layers = None, **options: Any) -> Cams:
    """The whole L-CRP heatmap under z⁺, which does not depend on ``layers``. See ``compute``."""
    return compute(model, images, ["lrp"], layers, **options)["lrp"]
