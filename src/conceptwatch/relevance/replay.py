"""Runs a recorded pass again from where it was changed, with the model's choices held fixed.

Top-k, NMS and region proposals keep their recorded results, so the same box is scored even when
the model itself would have dropped it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..tracing.tape import (
    LAYER,
    MATRIX_PRODUCTS,
    VIEW,
    WRITE,
    Node,
    ancestry,
    find_nested,
    map_nested,
    varies,
)
from .fusing import FusedConvolution, fused
from .outputs import after_last_weights
from .rules.mixing import batch_norm_terms

# These treat each entry of the first axis alone, so the batch can join that axis.
_BY_IMAGE = frozenset(
    {
        *("convolution", "max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d"),
        *("upsample_nearest2d", "upsample_bilinear2d", "_upsample_nearest_exact2d"),
    }
)
_VECTORISED = MATRIX_PRODUCTS | {"_softmax", "_safe_softmax", "native_layer_norm", "mean", "sum"}

#: A node, the changed nodes that it needs, and the fused convolution that gives it, if one does.
#: A bound method here would be a cycle, which keeps the record until the garbage collector runs.
_Step = tuple[Node, Sequence[Node], FusedConvolution | None]


def _fixed_arguments(node: Node) -> list[Node]:
    """Proposals, and masks that decide the size of a result."""
    if node.operation == "masked_select":
        return [node.arguments["mask"]]
    if node.operation in ("index", "index_put", "_index_put_impl"):
        is_fill = "values" in node.arguments and node.arguments["values"].tensor.ndim == 0
        return [] if is_fill else [*find_nested(node.arguments["indices"], Node)]
    return [*find_nested([node.arguments.get("rois")], Node)]


def value_sources(node: Node) -> list[Node]:
    fixed = _fixed_arguments(node)
    return [source for source in (*node.inputs, *node.conditions) if source not in fixed]


class Replay:
    """Computes ``outputs`` again. Tensors are (rows, *node's shape), one row for each variant."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        self.outputs = outputs
        self._path = ancestry(*filter(varies, outputs), sources=value_sources)
        self._sources = {node: value_sources(node) for node in self._path}
        self._post_processing = after_last_weights(*outputs)
        self._planned_for: set[int] = set()
        self._plan: list[_Step] = []

    def run(self, changes: Mapping[int, Callable[[Tensor], Tensor]]) -> list[Tensor]:
        """``changes`` maps a node's index to a function from its batch to the changed batch."""
        if self._planned_for != changes.keys():
            self._planned_for, self._plan = set(changes), self._steps(changes.keys())
        values: dict[Node, Tensor] = {}
        readers = Counter(source for _, sources, _ in self._plan for source in set(sources))
        readers.update(self.outputs)
        for node, sources, convolution in self._plan:
            if node.operation == VIEW and sources and readers[base := node.first] > 1:
                # Laid out as the model had it, once for all its views.
                values[base] = base.window.read(base.window.spread(values[base]))
            compute = convolution or partial(self._compute, node)
            values[node] = compute({source: values[source] for source in sources})
            if node.index in changes:
                values[node] = changes[node.index](values[node])
            for source in set(sources):
                readers[source] -= 1
                if not readers[source]:
                    del values[source]
        return [values[node] if node in values else node.tensor[None] for node in self.outputs]

    def _steps(self, starts: Collection[int]) -> list[_Step]:
        """Only what lies after the ``starts``."""
        changed: dict[Node, list[Node]] = {}
        readers: dict[Node, list[Node]] = defaultdict(list)
        for node in self._path:
            sources = [source for source in self._sources[node] if source in changed]
            if sources or node.index in starts:
                changed[node] = sources
            for source in sources:
                readers[source].append(node)
        plan: dict[Node, _Step] = {node: (node, own, None) for node, own in changed.items()}
        ends = {*starts, *(node.index for node in self.outputs)}
        for node in changed:
            if convolution := fused(node, readers, changed, ends):
                plan[convolution.last] = (convolution.last, convolution.sources, convolution)
        needed = set(self.outputs)
        for node, read, _ in reversed(plan.values()):
            if node in needed:
                needed.update(read)
        return [step for node, step in plan.items() if node in needed]

    def on(self, image: Tensor) -> list[Node]:
        """The record of ``outputs`` for other images. Its nodes keep their indices."""
        twins: dict[Node, Node] = {}
        for node in self._path:
            changed = {source: twins[source].tensor[None] for source in self._sources[node]}
            twins[node] = self._twin(node, image, changed, twins)
        return [twins.get(node, node) for node in self.outputs]

    def _twin(
        self, node: Node, image: Tensor, changed: dict[Node, Tensor], twins: dict[Node, Node]
    ) -> Node:
        def twin_of(source: Node) -> Node:
            return twins[source] if source in changed else Node(source.tensor)

        window = node.window
        if node.operation == VIEW:
            tensor = window.on(twins[node.first].tensor)
        else:
            value = image if node is self._path[0] else self._compute(node, changed)[0]
            tensor = window.on(node.like.new_empty(window.span)).copy_(value)
        indices = node.indices
        if indices is not None and node.signature is not None and not self._is_choice(node):
            positions = replace(node, signature=replace(node.signature, output=-1))
            indices = Node(self._compute(positions, changed)[0])
        return replace(
            node,
            held=tensor,
            arguments={key: map_nested(v, Node, twin_of) for key, v in node.arguments.items()},
            inputs=tuple(twins[source] for source in node.inputs if source in changed),
            conditions=tuple(twins[source] for source in node.conditions if source in changed),
            indices=indices,
        )

    def _is_choice(self, node: Node) -> bool:
        picks_class = node.operation in ("max", "min") and node in self._post_processing
        return node.indices is not None and (picks_class or node.operation in ("topk", "sort"))

    def _compute(self, node: Node, changed: dict[Node, Tensor]) -> Tensor:
        count = max((len(batch) for batch in changed.values()), default=1)

        def batch_of(source: Node) -> Tensor:
            if source not in changed:
                source.hold(source.tensor)  # Every variant reads it again.
            batch = changed[source] if source in changed else source.tensor[None]
            return batch.expand(count, *source.shape)

        if not changed or 0 in node.shape:
            return batch_of(node)
        if node.operation == LAYER:
            return batch_of(node.first)
        if node.operation == VIEW:
            memory = node.first.window.spread(batch_of(node.first))
            return node.window.read(memory)
        if node.operation == WRITE:
            return _written(node, batch_of)
        if self._is_choice(node):
            assert node.indices is not None
            axis = node.arguments.get("dim", -1) % len(node.first.shape)
            dropped = len(node.shape) < len(node.first.shape)
            chosen = node.indices.tensor.unsqueeze(axis) if dropped else node.indices.tensor
            taken = batch_of(node.first).gather(axis + 1, chosen.expand(count, *chosen.shape))
            return taken.view(count, *node.shape)
        return _batched(node, list(changed), batch_of)


def _written(node: Node, batch_of: Callable[[Node], Tensor]) -> Tensor:
    whole, before = node.window, batch_of(node.arguments["base"] or node)
    memory = whole.spread(before).clone(memory_format=torch.contiguous_format)
    for part in node.arguments["parts"]:
        part.window.read(memory).copy_(batch_of(part))
    return whole.read(memory)


def _batched(node: Node, changed: list[Node], batch_of: Callable[[Node], Tensor]) -> Tensor:
    assert node.signature is not None
    bind = partial(node.bind, keep=lambda tensor: tensor)
    if variables := _joined_arguments(node, changed):
        batch = [batch_of(source) for source in variables]
        joined = (
            each.flatten(0, 1).contiguous(memory_format=torch.channels_last) for each in batch
        )
        return bind(variables)(*joined).unflatten(0, (len(batch[0]), -1))
    written = node.signature.written
    is_pointwise = torch.Tag.pointwise in getattr(node.signature.function, "tags", ())
    if (is_pointwise or node.operation in _VECTORISED) and written in (None, "self"):
        variables = list(dict.fromkeys([*changed, *([node.first] if written else [])]))
        return torch.vmap(bind(variables))(*map(batch_of, variables))
    function = bind(changed)
    return torch.stack([function(*row) for row in zip(*map(batch_of, changed), strict=True)])


def _joined_arguments(node: Node, changed: list[Node]) -> list[Node]:
    """The arguments whose first axis can take the batch; none if the operation would mix them."""
    if node.operation == "cat" and node.arguments.get("dim", 0) % len(node.shape):
        variables = list(dict.fromkeys(node.first))
    elif changed == [node.first] and (node.operation in _BY_IMAGE or batch_norm_terms(node)):
        variables = changed
    else:
        return []
    return variables if all(len(source.shape) == 4 for source in variables) else []
