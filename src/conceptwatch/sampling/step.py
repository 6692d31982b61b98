"""Finds out what the network really gets, by running the user's step up to its call."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..module_state import evaluating

Images = Tensor | Sequence[Tensor]


class _Reached(BaseException):
    """Ends the step. It is no ``Exception``, so that the step's own handlers let it pass."""


@dataclass(frozen=True)
class Step:
    """One call of ``validation_step`` or ``test_step``.

    Attributes:
        module: the user's whole module, which may have no such step.
        network: the part of it that is explained.
        name: the step's.
        batch: as the data loader gave it.
        number: the batch's index.
        loader: the data loader's index.
        loaders: how many there are.
    """

    module: nn.Module
    network: nn.Module
    name: str
    batch: Any
    number: int = 0
    loader: int = 0
    loaders: int = 1

    @property
    def place(self) -> str:
        return f"batch {self.number}" + (f" of loader {self.loader}" if self.loader else "")

    def network_input(self) -> Images | None:
        """None if the step never passes images to the network. The batch is not changed."""
        if (step := getattr(self.module, self.name, None)) is None:
            return None
        arguments = [copy.deepcopy(self.batch), self.number, self.loader][: 2 + (self.loaders > 1)]
        parameters = inspect.signature(step).parameters.values()
        if not any(each.kind == each.VAR_POSITIONAL for each in parameters):
            del arguments[len(parameters) :]
        called, images = self._first_call(lambda: step(*arguments))
        if images is None or called is self.network:
            return images
        # The step went past ``forward`` to a part. What that got counts if ``forward`` hands it on.
        again, handed = self._first_call(lambda: self.network.forward(copy.deepcopy(images)))
        return images if again is called and are_equal(handed, images) else None

    def _first_call(self, run: Callable[[], object]) -> tuple[nn.Module | None, Images | None]:
        def stop(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
            raise _Reached(module, next(filter(_are_images, [*args, *kwargs.values()]), None))

        weighted = (m for m in self.network.modules() if next(m.parameters(), None) is not None)
        with (
            evaluating(self.module.modules()),
            torch.compiler.set_stance("force_eager"),
            ExitStack() as hooks,
        ):
            for each in {self.network, *weighted}:
                hooks.enter_context(
                    each.register_forward_pre_hook(stop, prepend=True, with_kwargs=True)
                )
            try:
                run()
            except _Reached as reached:
                return reached.args[0], reached.args[1]
        return None, None


def are_equal(first: Images | None, second: Images) -> bool:
    return (
        first is not None
        and len(first) == len(second)
        and all(
            a.dtype == b.dtype and a.shape == b.shape and torch.allclose(a.to(b), b, 0, 0, True)
            for a, b in zip(first, second, strict=True)
        )
    )


def _are_images(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(each, Tensor) and each.ndim == 3 for each in value)
    return isinstance(value, Tensor) and value.ndim == 4
