"""Finds the network in a module that may be a LightningModule, and its layers."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from .errors import SetupError
from .relevance.layers import parse_layers

#: Names from ``named_modules()`` or glob patterns. None stands for the default.
Layers = str | Sequence[str] | None
# By name, since each of Lightning's two packages has its own class, and neither may be imported.
_NO_FORWARD = frozenset({"LightningModule.forward", nn.Module.forward.__qualname__})


def find_network(module: nn.Module, name: str | None) -> nn.Module:
    children = [name for name, child in module.named_children() if [*child.parameters()]]
    if name is not None:
        modules = dict(module.named_modules())
        if name not in modules:
            raise SetupError(f"model={name!r} is no submodule. Choose from {children}.")
        return modules[name]
    if getattr(type(module).forward, "__qualname__", "") not in _NO_FORWARD:
        return module
    if len(children) != 1:
        raise SetupError(
            f"{type(module).__name__} has no forward method. Name the network with model=, "
            f"one of {children}."
        )
    return module.get_submodule(children[0])


def own_layers(module: nn.Module, network: nn.Module, layers: Layers) -> Sequence[str] | None:
    """The user's layers, named from the network. Names from the whole module work too."""
    if layers is None:
        return None
    modules = dict(network.named_modules())
    prefix = next(name for name, each in module.named_modules() if each is network)
    names = [
        name.removeprefix(f"{prefix}.") if isinstance(name, str) and name not in modules else name
        for name in ([layers] if isinstance(layers, str) else layers)
    ]
    parse_layers(names, modules)
    return names
