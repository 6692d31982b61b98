"""Rules for a user's own operations."""

from __future__ import annotations

from typing import Literal

from torch import nn

from ...errors import SetupError
from ...tracing.operations import operation_name
from ...tracing.tape import Node
from ..recipe import Recipe
from .elementwise import pass_through, stop
from .mixing import average
from .registry import MODULE_OPERATIONS, RULES, StepMaker
from .routing import route
from .step import Step

Kind = Literal["elementwise", "routing", "average", "constant"]


def _elementwise(node: Node, recipe: Recipe) -> Step:
    if not isinstance(node.first, Node) or node.first.shape != node.shape:
        raise SetupError(
            f"{node.operation!r} in module {node.module!r} is registered as 'elementwise', but "
            f"its output of shape {node.shape} does not have the shape of its first argument. "
            "Register it as 'routing' or 'average'."
        )
    return pass_through(node, recipe)


_KINDS: dict[str, StepMaker] = {
    "elementwise": _elementwise,
    "routing": route,
    "average": average,
    "constant": stop,
}


def register_rule(operation: str | type[nn.Module], kind: Kind) -> None:
    """Say how relevance passes through an operation that conceptwatch does not know.

    Args:
        operation: its name as the error message gives it, or a module class that is then treated
            as one operation, whatever happens inside it.
        kind: ``"elementwise"`` if each output stands for the first argument's value at the same
            place; ``"routing"`` if outputs are copies of inputs; ``"average"`` if the output is
            linear in the first argument with non-negative weights; ``"constant"`` to stop
            relevance there.

    Example:
        >>> class Snake(nn.Module):
        ...     def forward(self, x):
        ...         return x + x.sin() ** 2
        >>> register_rule(Snake, "elementwise")
    """
    if kind not in _KINDS:
        raise SetupError(f"Unknown kind of rule {kind!r}. Choose one of {tuple(_KINDS)}.")
    if isinstance(operation, str):
        name = operation_name(operation)
    elif isinstance(operation, type) and issubclass(operation, nn.Module):
        name = MODULE_OPERATIONS[operation] = f"{operation.__module__}.{operation.__qualname__}"
    else:
        raise SetupError(
            f"Cannot register a rule for {operation!r}. Give the operation's name as the error "
            "message shows it, or a module class."
        )
    RULES[name] = _KINDS[kind]
