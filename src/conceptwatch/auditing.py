"""``audit``: the bias test for a model and a data loader, without Lightning."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .bias.backgrounds import Source
from .bias.decision import Criteria, release_check
from .bias.measurement import BiasMeasurement, BiasSettings
from .bias.report import SwapRow, write_file, write_report, write_swaps
from .bias.verdict import Verdict, alerts_among
from .board.bias import MOST_PICTURED, bias_summaries
from .board.page import Page
from .board.record import Moment
from .concepts.summary import ClassConcepts
from .distributed import Ranks, terminal_progress
from .errors import SetupError
from .isolation import HALF_PRECISION, isolated, private_random_state
from .model import FrozenModel, check_module
from .network import find_network, own_layers
from .relevance.explainer import EstimatorName
from .relevance.recipe import Rule, RuleName
from .sampling.collector import MEMORY_GB, Collector, Groups, check_groups, check_memory
from .sampling.colours import Bands, check_bands
from .sampling.step import Step
from .tasks import Task
from .tasks.infer import check_task
from .tasks.names import read_class_names

_MOMENT = Moment("audit", None, None)


@dataclass(frozen=True)
class AuditResult:
    """The result of ``audit``.

    Attributes:
        verdicts: each labelled class's ``Verdict``.
        classes: one ``ClassConcepts`` for each class that was explained.
        notes: what was left out or could not be measured, and why.
    """

    verdicts: list[Verdict]
    classes: list[ClassConcepts] = field(repr=False)
    notes: list[str]
    _criteria: Criteria = field(repr=False)
    _swaps: list[SwapRow] = field(repr=False)
    _page: Page = field(repr=False)

    @property
    def alerts(self) -> list[Verdict]:
        """The verdicts that are alerts, the largest reliance first."""
        return alerts_among(self.verdicts)

    def save(
        self, path: str | os.PathLike[str], checkpoint: str | os.PathLike[str] | None = None
    ) -> None:
        """Write one of the monitor's files, by the suffix of ``path``.

        Args:
            path: ``.html`` for the page with all pictures, ``.json`` for the verdicts, or ``.csv``
                for each swap's scores.
            checkpoint: the file that the weights came from, which the first two then name.
        """
        path, named = os.fspath(path), None if checkpoint is None else os.fspath(checkpoint)
        suffix = os.path.splitext(path)[1].lower()
        if suffix == ".html":
            write_file(path, self._page.html(named))
        elif suffix == ".json":
            write_report(
                path, asdict(_MOMENT) | {"checkpoint": named}, self._criteria, self.verdicts
            )
        elif suffix == ".csv":
            write_swaps(path, self._swaps)
        else:
            raise SetupError(f"The name must end in .html, .json or .csv, unlike {path!r}.")


def audit(
    model: nn.Module,
    loader: Iterable[Any],
    class_names: Sequence[str] | Mapping[int, str] | None = None,
    *,
    task: Task | None = None,
    layers: str | Sequence[str] | None = None,
    rule: RuleName | Rule | None = None,
    composite: Any = None,
    estimator: EstimatorName = "heatmap",
    objects_per_class: int | None = None,
    top_concepts: int = 4,
    concepts: bool = True,
    sensitivity: bool = False,
    threshold: float = 0.1,
    tolerance: float = 0.25,
    max_swaps: int | None = None,
    seed: int = 0,
    backgrounds: Source | None = None,
    groups: Groups | None = None,
    bands: Bands | None = None,
    memory_gb: float = MEMORY_GB,
    on_alert: Callable[[Verdict], object] | None = None,
    fail_on_alert: bool = False,
) -> AuditResult:
    """Test every class for context bias, as ``ContextBiasMonitor`` does in ``trainer.validate``.

    The images are moved to the model's device. The model runs in evaluation mode, under the
    caller's autocast if there is one, and is left as it was. All other arguments are the monitor's.

    Args:
        model: a segmentation or detection model, or a ``LightningModule`` that holds one.
        loader: gives batches of images and targets. It is read once.

    Example:
        >>> masks = torch.zeros(60, 8, 8, dtype=torch.long)
        >>> masks[::2, 2:5, 2:5] = 1
        >>> images = torch.stack([masks == 0, masks == 1], 1) + 0.1 * torch.rand(60, 2, 8, 8)
        >>> result = audit(nn.Identity(), [(images, masks)], ["sky", "kite"], concepts=False)
        >>> result.verdicts[1].status, result.alerts
        ('clean', [])
    """
    check_module(model)
    check_task(task)
    check_memory(memory_gb)
    check_groups(groups)
    settings = BiasSettings.of(
        *(rule, composite, estimator, objects_per_class, top_concepts, concepts, True),
        *(threshold, tolerance, max_swaps, seed, backgrounds, sensitivity),
    )
    assert settings.criteria is not None
    network = find_network(model, None)
    layers = own_layers(model, network, layers)
    like = next(chain(network.parameters(), network.buffers(), [torch.zeros(0)]))
    device = like.device
    frozen = None
    with (
        private_random_state(device),
        closing(Collector(task, read_class_names(class_names), groups)) as collector,
    ):
        collector.request(audit, settings.sampled_per_class, memory_gb)
        for number, batch in enumerate(loader):
            if like.dtype in (*HALF_PRECISION, torch.float64):
                batch = tree_map_only(Tensor, partial(_image_as, like.dtype), batch)
            if hasattr(model, "validation_step"):
                batch = tree_map_only(Tensor, lambda each: each.to(device), batch)
            step = Step(model, network, "validation_step", batch, number)
            if task is None or task.forward is None:
                step.try_out(device)
            if frozen is None and (one := collector.check(step, device)):
                assert collector.reader.task is not None
                check_bands(bands, len(one.images[0]))
                frozen = FrozenModel(network, collector.reader.task, device)
                layers, _ = settings.check(frozen, one, layers, collector.reader)
            collector.add(step, device)
        sample = collector.sample(device, Ranks(progress=terminal_progress))
        assert frozen is not None
        with isolated(device, exact=False):
            collector.check_numbering(frozen, sample)
            measured = BiasMeasurement(frozen, sample, collector.reader, settings, layers, bands)
            classes = measured.classes(top_concepts)
            summaries = bias_summaries(measured, measured.verdicts, classes[:MOST_PICTURED])
        notes, page = collector.notes() + measured.notes, Page()
    summaries.draw()
    page.add("context_bias", _MOMENT, summaries.blobs)
    result = AuditResult(
        measured.verdicts, classes, notes, settings.criteria, measured.swap_rows(), page
    )
    for alert in result.alerts:
        if on_alert is not None:
            on_alert(alert)
    if fail_on_alert:
        release_check(result.verdicts, tolerance, None)
    return result


def _image_as(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    """As a Trainer in true half or double precision would. Boxes keep their digits."""
    return (
        tensor.to(dtype)
        if tensor.is_floating_point() and tensor.shape[-1:] != (4,) and tensor.ndim > 2
        else tensor
    )
