"""Leaves a user's modules as they were, whatever their ``forward`` does to them."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from functools import partial
from operator import is_
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_OWN_ATTRIBUTES = frozenset(vars(nn.Module()))
# A longer container holds data, such as a validation's outputs. Its items are not looked into.
_MOST_ITEMS, _DEEPEST = 16, 3


@contextmanager
def evaluating(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Evaluation mode. Afterwards the flags and all plain attributes are put back.

    The flags are set directly, since an overridden ``train`` may do much more.
    """
    undo: list[Callable[[], object]] = []
    try:
        for module in modules:
            attributes = vars(module)
            undo.append(partial(_refill, attributes, dict(attributes)))
            for name in attributes.keys() - _OWN_ATTRIBUTES:
                undo += _undo_steps(attributes[name], _DEEPEST)
            attributes["training"] = False
        yield
    finally:
        for step in undo:
            step()


def _undo_steps(value: Any, depth: int) -> list[Callable[[], object]]:
    """How to take back changes in place. The value stays the same object, as others may hold it."""
    if value is None or isinstance(value, int | float | str):
        return []
    if isinstance(value, Tensor):
        # Outside inference mode, a tensor that was made inside it cannot be changed.
        if value.is_inference():
            return []
        return [partial(_restore_tensor, value, value._version, value.detach().clone())]
    if isinstance(value, np.ndarray):
        is_plain = type(value) is np.ndarray and value.flags.writeable
        return [partial(np.copyto, value, value.copy())] if is_plain else []
    if isinstance(value, torch.Generator | np.random.RandomState):
        return [partial(value.set_state, value.get_state())]  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator):
        return [partial(setattr, value.bit_generator, "state", value.bit_generator.state)]
    if type(value) is random.Random:
        return [partial(value.setstate, value.getstate())]
    if isinstance(value, SimpleNamespace) or (is_dataclass(value) and not isinstance(value, type)):
        value = getattr(value, "__dict__", None)
    if not isinstance(value, dict | list | deque | set | tuple):
        return []
    steps: list[Callable[[], object]] = []
    if not isinstance(value, tuple):
        steps.append(partial(_refill, value, dict(value) if isinstance(value, dict) else [*value]))
    if depth and len(value) <= _MOST_ITEMS:
        for item in value.values() if isinstance(value, dict) else value:
            steps += _undo_steps(item, depth - 1)
    return steps


def _restore_tensor(tensor: Tensor, version: int, values: Tensor) -> None:
    if tensor._version != version:
        tensor.detach().copy_(values)


def _refill(container: Any, items: Any) -> None:
    now, before = container, items
    if isinstance(container, dict):
        now, before = container.values(), items.values()
    if len(now) != len(before) or not all(map(is_, now, before)):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(items)
