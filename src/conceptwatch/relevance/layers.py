"""From the user's layer names to the recorded tensors whose channels are the concepts."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ..errors import SetupError
from ..tracing.tape import MATRIX_PRODUCTS, WEIGHTED, Node
from .graph import Graph

DEFAULT_LAYER_COUNT = 3
Output = TypeVar("Output")


class ImageAxis(NamedTuple):
    """Along ``axis`` the images follow one another, so many times over."""

    axis: int
    repeats: int


@dataclass(frozen=True)
class Layer:
    """``axes`` gives the channel axis of each of its nodes: a shared module has one node a call.

    With several ``images``, ``image_axes`` says likewise where they lie.
    """

    channels: int
    axes: dict[int, int]
    images: int = 1
    image_axes: dict[int, ImageAxis] = field(default_factory=dict)

    @classmethod
    def of(cls, node: Node) -> Layer:
        return cls(_channels(node), {node.index: channel_axis(node) if node.shape else 0})

    def arranged(self, node: int, batch: Tensor) -> Tensor:
        """(rows, *node's shape) → rows × images × channels × …, as a view."""
        split, places = self._split(node, batch)
        return split.movedim(places, (1, 2))

    def per_channel(self, node: int, batch: Tensor) -> Tensor:
        """(rows, *node's shape) → rows × images × channels, summed over all places."""
        arranged = self.arranged(node, batch)
        return arranged.sum(list(range(3, arranged.ndim)))

    def select(self, node: int, batch: Tensor, chosen: Tensor) -> Tensor:
        """The filter of equation 3. ``chosen`` is rows × images × channels."""
        split, places = self._split(node, batch)
        factors = chosen[(..., *[None] * (split.ndim - 3))].movedim((1, 2), places)
        return (split * factors).reshape(max(len(batch), len(chosen)), *batch.shape[1:])

    def keep_peaks(self, maps: Mapping[int, Tensor]) -> None:
        """In place: of each row and image, only the largest value over all nodes stays, as 1."""
        views = [self.arranged(node, batch) for node, batch in maps.items()]
        tops = [view.amax(list(range(2, view.ndim))) for view in views]
        for view in views:
            top = torch.stack(tops).amax(0)[(..., *[None] * (view.ndim - 2))]
            view.copy_((view >= top) & (top > 0))

    def _split(self, node: int, batch: Tensor) -> tuple[Tensor, tuple[int, int]]:
        """With an axis for the images alone. Also the places of that axis and of the channels'."""
        channel = self.axes[node] + 1
        if node not in self.image_axes:
            return batch[:, None, None, None], (2, channel + 3)
        axis, repeats = self.image_axes[node]
        split = torch.unflatten(batch, axis + 1, (repeats, self.images, -1))
        return split, (axis + 2, channel + 2 if channel > axis else channel)


@dataclass(frozen=True)
class Request:
    """One entry of ``layers=``. ``part`` names one output (``:key``) or one call (``#2``)."""

    text: str
    modules: tuple[str, ...]
    part: str = ""

    def outputs(self, calls: Mapping[str, Sequence[Mapping[str, Output]]]) -> list[Output]:
        """What it names, of each module's outputs by call and key."""
        return [
            output
            for module in self.modules
            for number, call in enumerate(calls[module], start=1)
            for key, output in call.items()
            if self.part in ("", f":{key}", f"#{number}", f"#{number}:{key}")
        ]


def parse_layers(layers: str | Sequence[str], modules: Collection[str]) -> list[Request]:
    texts = [layers] if isinstance(layers, str) else list(layers)
    if not texts or not all(isinstance(text, str) for text in texts):
        raise SetupError(
            "layers must be one or more names from model.named_modules(), or glob patterns. Leave "
            "it out to have layers chosen across the depth."
        )
    return [_parse(text, [name for name in modules if name]) for text in texts]


def _parse(text: str, modules: list[str]) -> Request:
    if text in modules:
        return Request(text, (text,))
    stem = re.split("[:#]", text)[0]
    if stem in modules:
        return Request(text, (stem,), text[len(stem) :])
    if matching := tuple(name for name in modules if fnmatchcase(name, text)):
        return Request(text, matching)
    similar = [name for name in modules if name.endswith(f".{text}")]
    similar = similar[:5] or difflib.get_close_matches(text, modules, n=5, cutoff=0.5)
    raise SetupError(
        f"No layer is named {text!r}. "
        + (f"Did you mean one of {similar}? " if similar else f"Names start {modules[:5]}. ")
        + "Use names from model.named_modules(), or glob patterns."
    )


def find_layers(
    requests: Sequence[Request],
    calls: Mapping[str, list[dict[str, Node]]],
    modules: Mapping[str, nn.Module],
    on_path: Collection[int],
) -> dict[str, Layer]:
    """The requested layers that lie between the image and the class scores."""
    layers: dict[str, Layer] = {}
    for request in requests:
        available = {}
        for module in request.modules:
            for name, nodes in _outputs(module, calls[module], modules[module]).items():
                if axes := {n.index: channel_axis(n) for n in nodes if n.index in on_path}:
                    available[name] = Layer(_channels(nodes[0]), axes)
        found = {
            n: layer for n, layer in available.items() if not request.part or n == request.text
        }
        if available and not found:
            raise SetupError(f"No layer is named {request.text!r}. Its module has {[*available]}.")
        if not found:
            ran = any(calls[module] for module in request.modules)
            raise SetupError(
                f"The layer {request.text!r} "
                + ("does not lead to the class scores" if ran else "is never called in evaluation")
                + ", so it has no concepts to explain. Choose another, or leave layers= out."
            )
        layers |= found
    return layers


def _outputs(name: str, calls: list[dict[str, Node]], module: nn.Module) -> dict[str, list[Node]]:
    """Calls of a module with weights are one layer, since a channel is the same filter in each."""
    layouts = {tuple((key, _channels(node)) for key, node in call.items()) for call in calls}
    is_one = len(calls) == 1 or (len(layouts) == 1 and any(True for _ in module.parameters()))
    outputs: dict[str, list[Node]] = {}
    for number, call in enumerate(calls, start=1):
        for key, node in call.items():
            full_name = name + ("" if is_one else f"#{number}") + (f":{key}" * (len(call) > 1))
            outputs.setdefault(full_name, []).append(node)
    return outputs


def channel_axis(node: Node) -> int:
    if node.channel_axis is not None:
        return node.channel_axis
    return 1 if len(node.shape) > 3 else len(node.shape) - 1


def _channels(node: Node) -> int:
    return node.shape[channel_axis(node)] if node.shape else 1


def default_layers(path: list[Node], graph: Graph, modules: Mapping[str, nn.Module]) -> list[str]:
    """Hidden layers spread evenly over the depth, from the best kind of which there are enough."""
    weighted = graph.weighted & graph.reachable()
    heads = _heads_fed(path, weighted)
    named = [n for n in path if n.index in weighted and _stands_for(modules[n.module], n)]
    hidden = [node for node in named if node.index not in heads[node]] or named
    # A layer on one pyramid level only would say nothing about objects of other sizes.
    shared = [node for node in hidden if heads[node] == heads[path[0]]]
    convolutions = [node for node in shared if node.operation not in MATRIX_PRODUCTS]
    wide = [node for node in convolutions if not _is_pointwise(node)]
    for candidates in (wide, convolutions, shared, hidden):
        names = list(dict.fromkeys(node.module for node in candidates))
        if len(names) >= DEFAULT_LAYER_COUNT:
            parts = DEFAULT_LAYER_COUNT + 1
            return [names[len(names) * i // parts] for i in range(1, parts)]
    if not names:
        raise SetupError(
            "Found no convolution or linear module between the image and the class scores. Name "
            "the modules to watch with layers=."
        )
    return names


def norms_after(
    names: list[str], path: list[Node], graph: Graph, modules: Mapping[str, nn.Module]
) -> list[str]:
    """For each layer, the normalisation module that was folded into it, or else itself."""
    owners = {node.index: node.module for node in path}
    ends = {owners[index]: owners[graph.folded_into.get(index, index)] for index in graph.weighted}
    return [ends[name] if hasattr(modules[ends[name]], "weight") else name for name in names]


def _is_pointwise(node: Node) -> bool:
    return node.operation in WEIGHTED and set(node.arguments["weight"].shape[2:]) == {1}


def _heads_fed(path: list[Node], weighted: Collection[int]) -> dict[Node, set[int]]:
    """For each node, the last weighted layers that it leads to."""
    heads: dict[Node, set[int]] = {node: set() for node in path}
    for node in reversed(path):
        if node.index in weighted and not heads[node]:
            heads[node] = {node.index}
        for source in node.inputs:
            heads.get(source, set()).update(heads[node])
    return heads


def last_weighted(path: list[Node], weighted: Collection[int]) -> list[Node]:
    heads = _heads_fed(path, weighted)
    return [node for node in path if node.index in heads[node]]


def _stands_for(module: nn.Module, node: Node) -> bool:
    """Whether the module's output is this layer's: it is the layer, or adds its merged branches."""
    return bool(node.module) and (node.operation not in WEIGHTED or hasattr(module, "weight"))
