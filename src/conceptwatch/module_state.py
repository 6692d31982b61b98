"""Leaves a user's modules as they were, whatever their ``forward`` does to them."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

_OWN_ATTRIBUTES = frozenset(vars(nn.Module()))
# A longer container holds data, such as a validation's outputs. Its items are not looked into.
_MOST_ITEMS, _DEEPEST = 16, 3
_DATA = (type(None), int, float, str, tuple, list, dict, set, deque, Tensor, np.ndarray)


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
            if hasattr(type(module), "log_dict"):
                # Our passes must not enter what a LightningModule logs from its forward.
                attributes["log"] = lambda *args, **kwargs: None
        yield
    finally:
        for step in undo:
            step()


@contextmanager
def kept_buffers(module: nn.Module) -> Iterator[None]:
    """The module works on copies of its buffers, which are dropped afterwards."""
    tables = [each._buffers for each in module.modules()]
    originals = [dict(table) for table in tables]
    try:
        for table in tables:
            table |= {k: v.clone() for k, v in table.items() if v is not None and not is_lazy(v)}
        yield
    finally:
        for table, original in zip(tables, originals, strict=True):
            _refill(table, original)


def _undo_steps(value: Any, depth: int) -> list[Callable[[], object]]:
    """How to take back changes in place. The value stays the same object, as others may hold it."""
    if value is None or isinstance(value, int | float | str):
        return []
    if isinstance(value, Tensor):
        if value.is_meta or value.layout != torch.strided:
            return []
        if value.is_inference():
            return [partial(torch.inference_mode()(value.copy_), value.clone())]
        return [partial(_restore_tensor, value, value.data, value.data.clone())]
    if isinstance(value, np.ndarray):
        is_plain = type(value) is np.ndarray and value.flags.writeable
        return [partial(np.copyto, value, value.copy())] if is_plain else []
    if isinstance(value, torch.Generator | np.random.RandomState):
        return [partial(value.set_state, value.get_state())]  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator):
        return [partial(setattr, value.bit_generator, "state", value.bit_generator.state)]
    if type(value) is random.Random:
        return [partial(value.setstate, value.getstate())]
    if _holds_only_data(value):
        value = vars(value)
    if not isinstance(value, dict | list | deque | set | tuple):
        return []
    steps: list[Callable[[], object]] = []
    if not isinstance(value, tuple):
        steps.append(partial(_refill, value, dict(value) if isinstance(value, dict) else [*value]))
    if depth and len(value) <= _MOST_ITEMS:
        for item in value.values() if isinstance(value, dict) else value:
            steps += _undo_steps(item, depth - 1)
    return steps


def _holds_only_data(value: Any) -> bool:
    """A counter or a namespace. Not a logger or a Trainer, which others may change meanwhile."""
    attributes = getattr(value, "__dict__", None)
    if type(attributes) is not dict or isinstance(value, dict | list) or callable(value):
        return False
    return all(isinstance(each, _DATA) for each in attributes.values())


def _restore_tensor(tensor: Tensor, memory: Tensor, values: Tensor) -> None:
    if not torch.equal(memory, values):
        memory.copy_(values)
    if not tensor.is_set_to(memory):
        tensor.data = memory


def _refill(container: Any, items: Any) -> None:
    now, before = container, items
    if isinstance(container, dict):
        now, before = container.values(), items.values()
    if len(now) != len(before) or not all(map(is_, now, before)):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(items)
