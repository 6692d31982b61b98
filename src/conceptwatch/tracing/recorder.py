"""Records the operations of a forward pass as PyTorch's dispatcher sees them.

At this level every module, function and method has become one of a few dozen primitives.
Tensors are followed by the memory they occupy, so views need no rules and writes in place are
seen through every alias.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

from ..isolation import HALF_PRECISION
from .tape import (
    IMAGE,
    LAYER,
    MATRIX_PRODUCTS,
    VIEW,
    WEIGHTED,
    WRITE,
    Node,
    Signature,
    find_nested,
    map_nested,
    varies,
)
from .thrift import Thrift
from .windows import Window

# These read only the size and type of their argument.
_SHAPE_ONLY = frozenset(
    {
        *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
        *("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"),
    }
)

# The positions that these return are the model's choices, which a replay holds fixed.
_CHOICES = frozenset(
    {
        *("nonzero", "topk", "sort", "masked_select", "torchvision::nms"),
        *("_unique2", "unique_dim", "unique_consecutive"),
    }
)


@dataclass
class _Memory:
    """One block of memory: the node that it now holds, and all nodes that look into it."""

    content: Node | None = None
    views: dict[Window, Node] = field(default_factory=dict)
    readers: list[Node] = field(default_factory=list)


@dataclass(frozen=True)
class _Schema:
    name: str
    arguments: tuple[str, ...]
    written: tuple[str, ...]
    keeps_values: bool


def operation_name(qualified: str) -> str:
    """``aten::relu_`` → ``relu``; operations of other libraries keep their namespace."""
    name = qualified.removeprefix("aten::")
    return name if name.endswith("__") else name.removesuffix("_")


@cache
def _schema_of(function: Any) -> _Schema:
    arguments = function._schema.arguments
    return _Schema(
        name=operation_name(function._schema.name),
        arguments=tuple(argument.name for argument in arguments),
        written=tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write),
        keeps_values=function.is_view or torch.Tag.inplace_view in function.tags,
    )


def _without_halving(kwargs: Any) -> dict[str, Any]:
    given = dict(kwargs or {})
    return given | {"dtype": torch.float32} if given.get("dtype") in HALF_PRECISION else given


class FullPrecision(TorchDispatchMode):
    """While active, a model's own casts to half precision give float32."""

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return function(*args, **_without_halving(kwargs))


class Recorder(TorchDispatchMode):
    """While active, builds a ``Node`` for every tensor computed from ``image``."""

    def __init__(self, image: Tensor) -> None:
        super().__init__()
        self.modules = [""]
        # Weak, so that memory is freed once neither the model nor a node holds it.
        self._memory: WeakKeyDictionary[UntypedStorage, _Memory] = WeakKeyDictionary()
        self._thrift = Thrift()
        self._count = 0
        self._paused = 0
        self.image = self._add(image, IMAGE, {})
        self._hold(self.image)

    def node_of(self, tensor: Tensor) -> Node:
        """The node for what ``tensor`` holds now."""
        memory = self._memory_of(tensor)
        if memory.content is None:
            return self._constant(tensor)
        window = Window.of(tensor)
        if window not in memory.views:
            memory.views[window] = self._add(tensor, VIEW, {"base": memory.content})
        node = memory.views[window]
        if node.held is None:
            node.hold(tensor.detach())
        return node

    def mark_layer(self, tensor: Tensor) -> tuple[Tensor, Node]:
        """A copy of a layer's output for the model to go on with, which nothing else aliases."""
        with self.paused():
            copy = tensor.clone()
            node = self._add(copy, LAYER, {"self": self.node_of(tensor)})
            self._thrift.read(LAYER, node.inputs)
            self._hold(node)
        return copy, node

    def add_opaque(
        self, name: str, signature: Signature, arguments: dict[str, Any], output: Tensor
    ) -> None:
        """Enter work that was done while paused as one operation."""
        self._hold(self._add(output, name, arguments, signature))

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._paused += 1
        try:
            yield
        finally:
            self._paused -= 1

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = _without_halving(kwargs)
        schema = _schema_of(function)
        if schema.keeps_values or schema.name in _SHAPE_ONLY:
            return function(*args, **kwargs)

        given = dict(zip(schema.arguments, args, strict=False)) | kwargs
        tensors = list(find_nested(given.values(), Tensor))
        recording = not self._paused and any(map(self._follows, tensors))
        arguments = (
            {name: map_nested(value, Tensor, self.node_of) for name, value in given.items()}
            if recording
            else {}
        )
        overwritten = list(find_nested((given.get(name) for name in schema.written), Tensor))
        if recording:
            sources = filter(varies, find_nested(arguments.values(), Node))
            self._thrift.read(schema.name, [*dict.fromkeys(sources)])
        for tensor in overwritten:
            self._preserve(tensor)
        result = function(*args, **kwargs)
        if recording:
            signature = Signature(function, len(args), next(iter(schema.written), None))
            self._record(schema.name, signature, arguments, result, tensors, overwritten)
        return result

    def _record(
        self,
        name: str,
        signature: Signature,
        arguments: dict[str, Any],
        result: Any,
        given: list[Tensor],
        overwritten: list[Tensor],
    ) -> None:
        several = isinstance(result, list | tuple)
        outputs = list(find_nested([result], Tensor)) or overwritten
        aliased = set() if overwritten else {tensor.untyped_storage() for tensor in given}
        for position, output in enumerate(outputs):
            discrete = not self._carries_values(output, name)
            if (discrete and name in _CHOICES) or output.untyped_storage() in aliased:
                continue
            own = replace(signature, output=position if several else None)
            node = self._add(output, name, arguments, own, discrete)
            if several and outputs[-1].dtype == torch.int64:
                node.indices = self._constant(outputs[-1])
            self._hold(node)

    @staticmethod
    def _carries_values(output: Tensor, operation: str) -> bool:
        moves_byte_image = output.dtype == torch.uint8 and operation in {"stack", "cat", "clone"}
        return output.is_floating_point() or output.is_complex() or moves_byte_image

    def _add(
        self,
        tensor: Tensor,
        operation: str,
        arguments: dict[str, Any],
        signature: Signature | None = None,
        discrete: bool = False,
    ) -> Node:
        sources = dict.fromkeys(find_nested(arguments.values(), Node))
        inputs = tuple(filter(varies, sources))
        node = Node(
            tensor.detach(), operation, arguments, signature, self.modules[-1], self._count, inputs
        )
        node.discrete = discrete or not (inputs or operation == IMAGE)
        node.conditions = tuple(source for source in sources if source.discrete)
        node.raw = operation not in WEIGHTED and all(source.raw for source in inputs)
        node.channel_axis = _channel_axis(node)
        self._thrift.add(node)
        self._count += 1
        self._memory_of(tensor).readers.append(node)
        return node

    def _constant(self, tensor: Tensor) -> Node:
        node = Node(tensor.detach())
        self._memory_of(tensor).readers.append(node)
        return node

    def _hold(self, node: Node) -> None:
        """Make ``node`` the content of its memory, or of the part that it covers."""
        memory, window = self._memory_of(node.tensor), node.window
        if not window.covers_memory:
            base = memory.content
            whole = _whole(node.tensor) if base is None else base.window.on(node.tensor)
            node = self._add(whole, WRITE, {"base": base, "part": node})
        memory.content = node
        memory.views = {node.window: node}

    def _preserve(self, tensor: Tensor) -> None:
        """Before a write in place, move the nodes that look into this memory to a copy."""
        memory = self._memory_of(tensor)
        readers = [node for node in memory.readers if node.held is not None]
        if readers:
            copy = _whole(tensor).clone()
            for node in readers:
                old = node.tensor
                node.hold(copy.as_strided(old.shape, old.stride(), old.storage_offset()))
        memory.readers = []

    def _follows(self, tensor: Tensor) -> bool:
        """Whether ``tensor`` depends on the image."""
        memory = self._memory.get(tensor.untyped_storage())
        return memory is not None and memory.content is not None

    def _memory_of(self, tensor: Tensor) -> _Memory:
        return self._memory.setdefault(tensor.untyped_storage(), _Memory())


def _whole(tensor: Tensor) -> Tensor:
    return tensor.as_strided((Window.of(tensor).span,), (1,), 0)


def _channel_axis(node: Node) -> int | None:
    """The axis along which the last weighted layer's output features lie, if it is still one."""
    if node.operation in MATRIX_PRODUCTS:
        return len(node.shape) - 1
    if node.operation in WEIGHTED:
        return 1
    known = [source for source in node.inputs if source.channel_axis is not None]
    if node.operation == VIEW and known:
        base, axis = known[0].window, known[0].channel_axis
        assert axis is not None
        layout = list(zip(node.shape, node.window.strides, strict=True))
        alike = [i for i, (n, step) in enumerate(layout) if step == base.strides[axis] and n > 1]
        return alike[0] if alike and node.shape[alike[0]] <= base.shape[axis] else None
    return next((s.channel_axis for s in known if len(s.shape) == len(node.shape)), None)
