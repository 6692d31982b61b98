"""What the recorder needs to know of each of the dispatcher's operations."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..isolation import HALF_PRECISION

# These read only the size and type of their argument.
_SHAPE_ONLY = frozenset(
    {
        *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
        *("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"),
    }
)

# These return nothing but positions, which a replay holds fixed.
_POSITIONS_ONLY = frozenset({"nonzero", "torchvision::nms"})
_ALSO_POSTPONED = frozenset({"index", "stack", "cat", "max", "_to_copy"})


@dataclass(frozen=True)
class Schema:
    name: str
    arguments: tuple[str, ...]
    written: tuple[str, ...]
    is_recorded: bool
    is_composite: bool
    can_wait: bool


def operation_name(qualified: str) -> str:
    """``aten::relu_`` → ``relu``; operations of other libraries keep their namespace."""
    name = qualified.removeprefix("aten::")
    return name if name.endswith("__") else name.removesuffix("_")


@cache
def schema_of(function: Any) -> Schema:
    arguments, name = function._schema.arguments, operation_name(function._schema.name)
    keeps_values = function.is_view or torch.Tag.inplace_view in function.tags
    return Schema(
        name=name,
        arguments=tuple(argument.name for argument in arguments),
        written=tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write),
        is_recorded=not keeps_values and name not in _SHAPE_ONLY | _POSITIONS_ONLY,
        is_composite=function._can_decompose(),
        can_wait=(torch.Tag.pointwise in function.tags or name in _ALSO_POSTPONED)
        and not function._schema.is_mutable
        and len(function._schema.returns) == 1,
    )


def without_halving(kwargs: Any) -> dict[str, Any]:
    if kwargs and kwargs.get("dtype") in HALF_PRECISION:
        return {**kwargs, "dtype": torch.float32}
    return kwargs or {}


class FullPrecision(TorchDispatchMode):
    """While active, a model's own casts to half precision give float32."""

    # A model's own autocast keeps the weights that it has cast, which differ inside and outside.
    def __enter__(self) -> Any:
        torch.clear_autocast_cache()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        torch.clear_autocast_cache()
        super().__exit__(*error)

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return function(*args, **without_halving(kwargs))
