"""The record of one forward pass: a graph of tensors and the operations that made them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from .windows import Window

# Nodes that stand for no operation of PyTorch's.
CONSTANT = "<constant>"
IMAGE = "<image>"
VIEW = "<view>"
WRITE = "<write>"
LAYER = "<layer>"

MATRIX_PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm"})
CONVOLUTIONS = frozenset({"convolution", "_convolution"})
DEFORMABLE = "torchvision::deform_conv2d"
WEIGHTED = MATRIX_PRODUCTS | CONVOLUTIONS | {DEFORMABLE}
BATCH_NORMS = (
    *("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"),
    *("_native_batch_norm_legit", "_native_batch_norm_legit_no_training", "_batch_norm_no_update"),
)


@dataclass(frozen=True)
class Signature:
    """How to call a recorded operation again."""

    function: Callable[..., Any]
    positional: int
    written: str | None = None
    output: int | None = None


@dataclass(eq=False)
class Node:
    """One tensor as it was when the model computed it, and the operation behind it.

    In ``arguments`` every tensor is a ``Node``: a constant, or one that depends on the image.
    ``inputs`` lists the latter. ``raw`` says that no weighted layer lies between it and the image.

    A ``discrete`` node is a mask or an index, or is computed from those alone. For relevance it is
    a constant, but a replay computes it again. ``conditions`` lists such arguments.

    ``held`` is None once the values were let go; ``tensor`` then computes them again. They may be
    laid out differently from the model's own, whose place in memory is ``window``.
    """

    held: Tensor | None
    operation: str = CONSTANT
    arguments: dict[str, Any] = field(default_factory=dict)
    signature: Signature | None = None
    module: str = ""
    index: int = -1
    inputs: tuple[Node, ...] = ()
    indices: Node | None = None
    channel_axis: int | None = None
    raw: bool = False
    discrete: bool = False
    conditions: tuple[Node, ...] = ()
    non_negative: bool = False

    def __repr__(self) -> str:
        return f"Node({self.operation}, {tuple(self.shape)}, in {self.module!r})"

    @property
    def tensor(self) -> Tensor:
        if self.held is not None:
            return self.held
        if self.operation == LAYER:
            return self.inputs[0].tensor
        return self.bind([], lambda tensor: tensor)()

    @cached_property
    def window(self) -> Window:
        return Window.of(self.tensor)

    @cached_property
    def like(self) -> Tensor:
        """An empty tensor of its type and device."""
        return self.tensor.new_empty(0)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.window.shape

    def hold(self, values: Tensor | None) -> None:
        """Keep these equal values instead, or none."""
        _ = self.window, self.like
        self.held = values

    @property
    def first(self) -> Any:
        """The operation's first argument, which is the data in nearly all of them."""
        return next(iter(self.arguments.values()))

    def bind(
        self, variables: Sequence[Node], keep: Callable[[Tensor], Tensor]
    ) -> Callable[..., Tensor]:
        """The operation as a function of ``variables``; other tensors are fixed to ``keep(t)``."""
        assert self.signature is not None
        signature = self.signature
        is_picky = self.operation == "native_group_norm"  # On a GPU it takes no other layout.
        # An empty node stands for each variable, so that the function keeps none of the record.
        slots = {node: Node(None, index=position) for position, node in enumerate(variables)}
        template = {
            name: map_nested(value, Node, lambda node: slots.get(node) or keep(node.tensor))
            for name, value in self.arguments.items()
        }

        def call(*tensors: Tensor) -> Tensor:
            filled = {
                name: map_nested(value, Node, lambda slot: tensors[slot.index])
                for name, value in template.items()
            }
            if signature.written is not None:
                filled[signature.written] = filled[signature.written].clone()
            if is_picky:
                filled["input"] = filled["input"].contiguous()
            items = list(filled.items())
            result = signature.function(
                *(value for _, value in items[: signature.positional]),
                **dict(items[signature.positional :]),
            )
            return result if signature.output is None else result[signature.output]

        return call


def varies(argument: object) -> bool:
    """Whether an argument of an operation depends on the image."""
    return isinstance(argument, Node) and argument.operation != CONSTANT and not argument.discrete


def value_of(argument: Any) -> Any:
    """The tensor behind an argument, or the plain number that it is."""
    return argument.tensor if isinstance(argument, Node) else argument


# A union would be built anew for each of a record's many thousand checks.
_SEQUENCES = (list, tuple)


def map_nested(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, _SEQUENCES):
        return [map_nested(item, kind, function) for item in value]
    return value


def find_nested(values: Iterable[Any], kind: type) -> Iterator[Any]:
    for value in values:
        if isinstance(value, kind):
            yield value
        elif isinstance(value, _SEQUENCES):
            yield from find_nested(value, kind)


def tensors_by_key(output: Any, path: tuple[str, ...] = ()) -> dict[str, Tensor]:
    """The tensors in a module's output. A key is the dict keys and list places, joined by dots."""
    if isinstance(output, Tensor):
        return {".".join(path): output}
    if isinstance(output, list | tuple):
        output = dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    parts = output.items() if isinstance(output, Mapping) else ()
    return {k: v for key, part in parts for k, v in tensors_by_key(part, (*path, str(key))).items()}


def ancestry(
    *nodes: Node, sources: Callable[[Node], Iterable[Node]] = lambda node: node.inputs
) -> list[Node]:
    """The nodes and all that they depend on, in the order of computation."""
    found, waiting = set(nodes), list(nodes)
    while waiting:
        for source in sources(waiting.pop()):
            if source not in found:
                found.add(source)
                waiting.append(source)
    return sorted(found, key=lambda member: member.index)
