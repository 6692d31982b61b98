"""Which layers to map if the user names none: the last maps on the way to the class scores."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from ..errors import SetupError
from ..model import FrozenModel
from ..relevance.graph import Graph
from ..relevance.layers import Layer, last_weighted
from ..relevance.modules import feeding, output_names
from ..relevance.positions import grid_of
from ..relevance.recipe import Recipe, Rule
from ..relevance.recording import Calls, survey
from ..tasks import Batch
from ..tracing.tape import Node, ancestry

_NARROWEST_PYRAMID = 16


def default_layers(model: FrozenModel, one: Batch) -> list[str]:
    """A detector's feature pyramid, or else what each class head reads."""
    recording = survey(model, one)
    if model.task.has_boxes and (pyramid := _pyramid(recording.calls)):
        return [pyramid]
    output = recording.recorder.node_of(recording.output[0].scores)
    names = output_names(model.modules, recording)

    def choose() -> list[str]:
        graph = Graph([output], recording.recorder.image, Recipe(Rule("gradient")))
        heads = last_weighted(ancestry(output, sources=feeding), graph.weighted & graph.reachable())
        on_grid = [head for head in heads if grid_of(head, Layer.of(head))]
        if 0 < len(on_grid) < len(heads) and all(head in names for head in on_grid):
            # The others make queries, which read these maps as a class head would.
            return [names[head] for head in on_grid]
        found = (next(_maps_before(head, names, graph, output), None) for head in on_grid or heads)
        return list(dict.fromkeys(names[node] for node in found if node is not None))

    if not (layers := model.call(choose)):
        raise SetupError(
            "Found no module whose output is a map of the image and leads to the class scores. "
            "Name the modules to map with layers=."
        )
    return layers


def _pyramid(calls: Calls) -> str | None:
    """The last module that returns maps of several sizes with the same channels."""
    found = []
    for name, own in calls.items():
        maps = [
            n for call in own[:1] for n in call.values() if len(n.shape) == 4 and n.shape[0] == 1
        ]
        channels = {node.shape[1] for node in maps if node.channel_axis == 1}
        is_pyramid = len({node.shape for node in maps}) > 1 and len({n.shape[1] for n in maps}) == 1
        if name and is_pyramid and max(channels, default=0) >= _NARROWEST_PYRAMID:
            found.append((max(node.index for node in maps), -len(name), name))
    return max(found)[2] if found else None


def _maps_before(
    head: Node, names: Mapping[Node, str], graph: Graph, output: Node
) -> Iterator[Node]:
    """From the latest on. Those that nothing bypasses come first, and the head itself last."""
    path = ancestry(head, sources=feeding)
    whole, earliest = [], head.index
    for node in reversed(path):
        if node.index <= earliest and node is not head:
            whole.append(node)
        earliest = min([earliest, *(source.index for source in feeding(node))])
    for node in dict.fromkeys([*_deep(whole, path), *reversed(path[:-1]), head]):
        if node in names and not node.raw and _matters(node, graph, output):
            yield node


def _deep(nodes: Sequence[Node], path: Sequence[Node]) -> list[Node]:
    """Those past the first third. Before a network's first branch, nothing is bypassed either."""
    return [node for node in nodes if node.index >= path[len(path) // 3].index]


def _matters(node: Node, graph: Graph, output: Node) -> bool:
    """Whether it is a map whose cells are read. A transformer's last patches often are not."""
    layer = Layer.of(node)
    if (grid := grid_of(node, layer)) is None:
        return False
    if grid.order is None or not output.tensor.numel():
        return grid.order is not None or min(node.shape[2:]) > 1
    reached = graph.backward({output.index: output.tensor[None]}, [node.index])
    return any(grid.maps(layer.arranged(node.index, gradient)).any() for _, gradient in reached)
