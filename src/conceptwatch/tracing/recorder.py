"""Records the operations of a forward pass as PyTorch's dispatcher sees them.

At this level every module, function and method has become one of a few dozen primitives.
Tensors are followed by the memory they occupy, so views need no rules and writes in place are
seen through every alias.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import _get_current_dispatch_mode

from .operations import FullPrecision, Schema, schema_of, without_halving
from .signs import is_non_negative
from .tape import (
    CONSTANT,
    IMAGE,
    LAYER,
    MATRIX_PRODUCTS,
    VIEW,
    WEIGHTED,
    WRITE,
    Node,
    Signature,
    ancestry,
    find_nested,
    map_nested,
)
from .thrift import Thrift
from .windows import Window

# The positions that these return are the model's choices, which a replay holds fixed.
_CHOICES = frozenset(
    {
        *("topk", "sort", "masked_select"),
        *("_unique2", "unique_dim", "unique_consecutive"),
    }
)


# An operation's node can wait if its tensors are so small that keeping them costs nothing.
_SMALL = 2**14
# These replace all values of the tensor that they write to.
_OVERWRITING = frozenset({"copy", "fill", "zero"})


@dataclass(slots=True)
class _Memory:
    """One block of memory: the node that it now holds, and all nodes that look into it.

    ``parts`` were written since ``content``. They become one node when the memory is next read.
    """

    content: Node | None = None
    postponed: _Call | None = None
    parts: list[Node] = field(default_factory=list)
    views: dict[Window, Node] = field(default_factory=dict)
    readers: list[Node] = field(default_factory=list)


@dataclass(slots=True)
class _Call:
    function: Any
    schema: Schema
    args: Any
    kwargs: dict[str, Any]
    tensors: list[Tensor]
    module: str
    result: Tensor | None = None

    @property
    def given(self) -> dict[str, Any]:
        return dict(zip(self.schema.arguments, self.args, strict=False), **self.kwargs)


class Recorder(FullPrecision):
    """While active, builds a ``Node`` for every tensor computed from ``image``."""

    def __init__(self, image: Tensor) -> None:
        super().__init__()
        self.modules = [""]
        # Weak, so that memory is freed once neither the model nor a node holds it.
        self._memory: WeakKeyDictionary[UntypedStorage, _Memory] = WeakKeyDictionary()
        self._thrift = Thrift()
        self._postponed: list[_Call] = []
        self._in_use: set[UntypedStorage] = set()
        self.count = 0
        self._paused = 0
        self.image = self._add(image, IMAGE, {})
        self._hold(self.image)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled while we record, and the guard against it is slow."""
        return False

    def node_of(self, tensor: Tensor) -> Node:
        """The node for what ``tensor`` holds now."""
        memory = self._memory_of(tensor)
        if memory.postponed is not None:
            self._catch_up(memory.postponed)
        if memory.parts:
            self._join_parts(memory, tensor)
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
        schema, kwargs = schema_of(function), without_halving(kwargs)
        if schema.written and self._postponed:
            self._before_write(schema, args, kwargs)
        if torch.is_inference_mode_enabled():
            # In the model's own inference mode, operations arrive before they are taken apart.
            if schema.is_composite:
                with self:
                    return function.decompose(*args, **kwargs)
            if schema.is_recorded:
                with torch.inference_mode(False), torch.no_grad():
                    return self._run(function, schema, args, kwargs)
        if not schema.is_recorded:
            return function(*args, **kwargs)
        return self._run(function, schema, args, kwargs)

    def _run(self, function: Any, schema: Schema, args: Any, kwargs: dict[str, Any]) -> Any:
        if schema.name == "index":
            args = args[0], _as_positions(args[1])
        tensors = list(find_nested((*args, *kwargs.values()) if kwargs else args, Tensor))
        is_followed = not self._paused and any(map(self._follows, tensors))
        if not (is_followed or schema.written):
            return function(*args, **kwargs)
        call = _Call(function, schema, args, kwargs, tensors, self.modules[-1])
        if schema.can_wait and max(map(Tensor.numel, tensors)) <= _SMALL:
            return self._postpone(call)
        overwritten = list(find_nested(map(call.given.get, schema.written), Tensor))
        arguments = self._arguments(call) if is_followed else {}
        for tensor in overwritten:
            self._preserve(tensor)
        result = function(*args, **kwargs)
        if arguments:
            self._record(call, arguments, result, overwritten)
        return result

    def _postpone(self, call: _Call) -> Tensor:
        """Most of a detector's operations work on its boxes, and never need a node."""
        call.result = call.function(*call.args, **call.kwargs)
        self._memory_of(call.result).postponed = call
        self._postponed.append(call)
        self._in_use.update([tensor.untyped_storage() for tensor in (*call.tensors, call.result)])
        return call.result

    def _catch_up(self, last: _Call) -> None:
        """Make the node of a postponed operation, after those of the ones that it needs."""
        waiting = [last]
        while waiting:
            call = waiting[-1]
            needed = (self._memory_of(tensor).postponed for tensor in call.tensors)
            if earlier := next(filter(None, needed), None):
                waiting.append(earlier)
                continue
            assert call.result is not None
            self._memory_of(call.result).postponed = None
            self._record(call, self._arguments(call), waiting.pop().result, [])

    def _before_write(self, schema: Schema, args: Any, kwargs: dict[str, Any]) -> None:
        """Postponed operations must see their tensors as they were."""
        given = dict(zip(schema.arguments, args, strict=False), **kwargs)
        written = find_nested(map(given.get, schema.written), Tensor)
        if any(tensor.untyped_storage() in self._in_use for tensor in written):
            for call in self._postponed:
                if call.result is not None and self._memory_of(call.result).postponed is call:
                    self._catch_up(call)
            self._postponed, self._in_use = [], set()

    def _arguments(self, call: _Call) -> dict[str, Any]:
        given = call.given
        if call.schema.name in _OVERWRITING and call.schema.written:
            given["self"] = given["self"].new_zeros(()).expand_as(given["self"])
        arguments = {key: map_nested(value, Tensor, self.node_of) for key, value in given.items()}
        self._thrift.read(call.schema.name, _sources(arguments)[0])
        return arguments

    def _record(
        self, call: _Call, arguments: dict[str, Any], result: Any, overwritten: list[Tensor]
    ) -> None:
        name = call.schema.name
        signature = Signature(call.function, len(call.args), next(iter(call.schema.written), None))
        several = isinstance(result, list | tuple)
        outputs = list(find_nested([result], Tensor)) or overwritten
        aliased = set() if overwritten else {tensor.untyped_storage() for tensor in call.tensors}
        for position, output in enumerate(outputs):
            discrete = not self._carries_values(output, name)
            if (discrete and name in _CHOICES) or output.untyped_storage() in aliased:
                continue
            own = replace(signature, output=position) if several else signature
            node = self._add(output, name, arguments, own, discrete)
            node.module = call.module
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
        inputs, conditions = _sources(arguments)
        node = Node(
            tensor.detach(), operation, arguments, signature, self.modules[-1], self.count, inputs
        )
        node.discrete = discrete or not (inputs or operation == IMAGE)
        node.conditions = conditions
        node.raw = operation not in WEIGHTED and all(source.raw for source in inputs)
        node.channel_axis = _channel_axis(node)
        node.non_negative = is_non_negative(node)
        self._thrift.add(node)
        self.count += 1
        self._memory_of(tensor).readers.append(node)
        return node

    def _constant(self, tensor: Tensor) -> Node:
        node = Node(tensor.detach())
        self._memory_of(tensor).readers.append(node)
        return node

    def _hold(self, node: Node) -> None:
        """Make ``node`` the content of its memory, or of the part that it covers."""
        memory = self._memory_of(node.tensor)
        if node.window.covers_memory:
            memory.content, memory.parts, memory.views = node, [], {node.window: node}
        else:
            memory.parts.append(node)

    def _join_parts(self, memory: _Memory, tensor: Tensor) -> None:
        base = memory.content
        whole = _whole(tensor) if base is None else base.window.on(tensor)
        self._hold(self._add(whole, WRITE, {"base": base, "parts": memory.parts}))

    def _preserve(self, tensor: Tensor) -> None:
        """Before a write in place, move the nodes that it would change to a copy."""
        memory, written = self._memory_of(tensor), Window.of(tensor)
        readers = [node for node in memory.readers if node.held is not None]
        if any(written.may_meet(node.window) for node in readers):
            copy = _whole(tensor).clone()
            for node in readers:
                old = node.tensor
                node.hold(copy.as_strided(old.shape, old.stride(), old.storage_offset()))
            readers = []
        memory.readers = readers

    def _follows(self, tensor: Tensor) -> bool:
        """Whether ``tensor`` depends on the image."""
        memory = self._memory.get(tensor.untyped_storage())
        return memory is not None and bool(memory.content or memory.parts or memory.postponed)

    def _memory_of(self, tensor: Tensor) -> _Memory:
        storage = tensor.untyped_storage()
        if (memory := self._memory.get(storage)) is None:
            memory = self._memory[storage] = _Memory()
        return memory


def _sources(arguments: dict[str, Any]) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
    """Those that depend on the image by their values, and those that are masks or indices."""
    inputs: dict[Node, None] = {}
    conditions: dict[Node, None] = {}
    for node in find_nested(arguments.values(), Node):
        if node.operation != CONSTANT:
            (conditions if node.discrete else inputs)[node] = None
    return tuple(inputs), tuple(conditions)


def _as_positions(indices: list[Tensor | None]) -> list[Tensor | None]:
    """PyTorch would find a mask's positions itself, and again for each use of the record."""
    return [
        positions
        for index in indices
        for positions in (
            index.nonzero().unbind(1)
            if index is not None and index.dtype == torch.bool and index.ndim
            else [index]
        )
    ]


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


def recorded_depths(tensors: Sequence[Tensor]) -> list[int] | None:
    """How many weighted layers each one took. None if nothing is recording."""
    recorder = _get_current_dispatch_mode()
    if not isinstance(recorder, Recorder):
        return None
    return [sum(n.operation in WEIGHTED for n in ancestry(recorder.node_of(t))) for t in tensors]
