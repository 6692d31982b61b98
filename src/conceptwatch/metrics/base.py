"""What the Metrics share: sums for each class, the choice of one figure, and the plot."""

from __future__ import annotations

import zlib
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from ..errors import SetupError, require_counts
from ..functional.terms import check_labels, sum_by_class


class ClassMetric(Metric):
    """Its state is the sum of the objects' terms, with a row for each class or one for all.

    ``shape`` is that of one object's terms. ``figures`` names the entries of a result that is a
    dict, and ``figure`` picks one of them.
    """

    is_differentiable = False
    full_state_update = False

    totals: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        num_classes: int | None,
        per_class: bool,
        figures: Sequence[str] = (),
        figure: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_counts(num_classes=num_classes)
        if per_class and num_classes is None:
            raise SetupError("per_class=True needs num_classes, one more than the highest label.")
        if figure not in (None, *figures):
            raise SetupError(f"figure must be one of {figures}, not {figure!r}.")
        self.num_classes, self.per_class, self.figure = num_classes, per_class, figure
        totals = torch.zeros(num_classes or 1, *shape, dtype=torch.float64)
        self.add_state("totals", totals, dist_reduce_fx="sum")

    def _keep_apart(self, *settings: object) -> None:
        """A ``MetricCollection`` joins metrics whose states are equal, as all empty ones are."""
        code = zlib.crc32(repr((type(self).__name__, *settings)).encode())
        # States are compared with a tolerance, so each digit stands alone.
        digits = torch.tensor(list(code.to_bytes(4, "big")))
        self.add_state("settings", digits, dist_reduce_fx="max")

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """The sums follow the module's device. In its half precision they would stop growing."""
        return super()._apply(lambda state: state.to(fn(state).device), *args, **kwargs)

    @abstractmethod
    def _from_totals(self, totals: Tensor) -> Tensor | dict[str, Tensor]:
        """The functional compute step."""

    def _add(self, terms: Tensor, labels: Tensor | None) -> None:
        if labels is None and self.per_class:
            raise SetupError("With per_class=True, update needs labels=: each object's class.")
        if labels is None or self.num_classes is None:
            labels = torch.zeros(len(terms), dtype=torch.long)
        check_labels(labels, len(terms), len(self.totals))
        self.totals += sum_by_class(terms.to(self.totals), labels, len(self.totals))

    def _summed(self) -> Tensor:
        return self.totals if self.per_class else self.totals.sum(0)

    def compute(self) -> Any:
        """A tensor, or a dict of them if the metric has several figures and none was picked."""
        result = self._from_totals(self._summed())
        return result[self.figure] if isinstance(result, dict) and self.figure else result

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot one result, or a list of results over time.

        Args:
            val: what ``compute`` or ``forward`` gave. By default the present result.
            ax: the matplotlib axes to draw on.

        Returns:
            The figure and the axes.
        """
        result = self.compute() if val is None else val
        series = result if isinstance(result, dict) else {type(self).__name__: result}
        if not all(isinstance(each, Tensor) and each.ndim for each in series.values()):
            return self._plot(result, ax)
        from matplotlib import pyplot, ticker  # slow to import

        axes = ax or pyplot.subplots()[1]
        for name, values in series.items():
            if values.ndim == 2:
                image = axes.imshow(values.cpu().numpy(), aspect="auto", vmin=0, vmax=1)
                axes.set(xlabel="concept", ylabel="class")
                axes.figure.colorbar(image, label=name)
            else:
                axes.plot(values.cpu(), "o", label=name)
                axes.set(xlabel="class" if self.per_class else "concept")
                axes.legend()
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        return axes.figure, axes


def fit_concepts(terms: Tensor, num_concepts: int | None) -> Tensor:
    """objects × concepts × 2 as a state keeps it: for each concept, or for all together."""
    if num_concepts is None:
        return terms.sum(1)
    check_concepts(terms.shape[1], num_concepts)
    return terms


def check_concepts(given: int, num_concepts: int) -> None:
    if given != num_concepts:
        raise SetupError(
            f"The input has {given} concepts, but the metric was made with "
            f"num_concepts={num_concepts}."
        )
