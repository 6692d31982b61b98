"""Which rule belongs to which operation."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from torch import nn

from ...errors import NoRuleError
from ...tracing.tape import Node
from ..recipe import Recipe
from .step import Step

StepMaker = Callable[[Node, Recipe], Step]
Maker = TypeVar("Maker", bound=StepMaker)

RULES: dict[str, StepMaker] = {}
MODULE_OPERATIONS: dict[type[nn.Module], str] = {}


def rule_for(*operations: str) -> Callable[[Maker], Maker]:
    def register(maker: Maker) -> Maker:
        RULES.update(dict.fromkeys(operations, maker))
        return maker

    return register


def module_operation(module: nn.Module) -> str | None:
    """The name under which ``module`` is recorded as one operation, if its class has a rule."""
    known = (kind for kind in type(module).__mro__ if kind in MODULE_OPERATIONS)
    return next((MODULE_OPERATIONS[kind] for kind in known), None)


def no_rule(node: Node, reason: str = "") -> NoRuleError:
    place = f"module {node.module!r}" if node.module else "the model's own forward"
    return NoRuleError(
        f"No relevance rule for the operation {node.operation!r} in {place}. "
        + (f"{reason} " if reason else "")
        + f"Register one with cw.register_rule({node.operation!r}, kind), or for the whole "
        "module with cw.register_rule(ModuleClass, kind), where kind is 'elementwise' (each "
        "output stands for the input at its place), 'routing' (outputs are copies of inputs), "
        "'average' (a linear mix with non-negative weights) or 'constant' (relevance stops). "
        "Or pass rule='gradient', which needs no rules."
    )
