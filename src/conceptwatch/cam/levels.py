"""The named layers' outputs as maps: from hooks where that is safe, and otherwise from a record."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from ..errors import SetupError
from ..isolation import HALF_PRECISION
from ..model import FrozenModel, are_close, predictions_agree
from ..relevance.layers import Layer, Request
from ..relevance.outputs import gives_probabilities
from ..relevance.positions import Grid, grid_of
from ..relevance.recording import layer_outputs, record, records_probabilities
from ..relevance.splitting import Inseparable, split_by_image
from ..tasks import Batch, Prediction


class RecordedLevels:
    """For any layout, such as tokens or windows, and for backward passes.

    Attributes:
        maps: by their node, images × channels × rows × columns.
        image: the images' node.
        outputs: each image's scores in the record.
    """

    def __init__(self, model: FrozenModel, batch: Batch, requests: Sequence[Request]) -> None:
        self._stated = model.task.probabilities
        recording = record(model, batch, _modules(requests))
        nodes = {n.index: n for each in requests for n in each.outputs(recording.calls) if n.shape}
        found = {index: Layer.of(node) for index, node in nodes.items()}
        self._layers = split_by_image(model, batch, recording, found, tf32=False)
        self.predictions, self.image = recording.output, recording.recorder.image
        self.outputs = [recording.recorder.node_of(each.scores) for each in self.predictions]
        grids = {index: grid_of(node, self._layers[index]) for index, node in nodes.items()}
        self._grids: dict[int, Grid] = {index: grid for index, grid in grids.items() if grid}
        for request in requests:
            if request.part and not request.outputs(recording.calls):
                keys = [list(call) for call in recording.calls[request.modules[0]]]
                raise SetupError(
                    f"No layer is named {request.text!r}. The keys of its module's outputs, call "
                    f"by call, are {keys}."
                )
            if not any(node.index in self._grids for node in request.outputs(recording.calls)):
                raise SetupError(
                    f"The layer {request.text!r} gives no maps of the image. Name a convolution, a "
                    "feature pyramid or a block of patch tokens in layers=."
                )
        self.maps = {n: self.as_maps(n, nodes[n].tensor[None])[0] for n in self._grids}

    def as_maps(self, node: int, values: Tensor) -> Tensor:
        """(rows, *node's shape) → rows × images × channels × height × width."""
        return self._grids[node].maps(self._layers[node].arranged(node, values))

    def has_probabilities(self, image: int) -> bool:
        return gives_probabilities(self.outputs[image], self._stated)


class HookedLevels:
    """From a plain pass, which takes the host a fraction of a record's time.

    ``maps`` is empty unless every output has the form of a convolution's, and so is a map.
    """

    def __init__(self, model: FrozenModel, batch: Batch, requests: Sequence[Request]) -> None:
        self._model, self._batch, self._requests = model, batch, requests
        self.maps: dict[int, Tensor] = {}
        # With these, tokens or regions can have such a shape by chance.
        if any(isinstance(each, nn.Linear | nn.LayerNorm) for each in model.modules.values()):
            return
        if not all(_reads_the_image(model.modules[name]) for name in _modules(requests)):
            return
        forms: set[object] = set()
        with ExitStack() as hooks:
            for each in model.modules.values():
                if isinstance(each, nn.Conv2d):
                    hooks.enter_context(
                        each.register_forward_hook(lambda _, __, output: forms.add(_form(output)))
                    )
            self.predictions, levels = self._run(batch)
        if all(_form(level) in forms and _is_plain(level, len(batch)) for level in levels):
            self.maps = dict(enumerate(levels))
        if self.maps and len(batch) > 1:
            self._compare_last_image()

    def has_probabilities(self, image: int) -> bool:
        if self._model.task.probabilities is None and self.predictions[image].scores.min() < 0:
            return False
        return records_probabilities(self._model, self._batch[image])

    def _run(self, batch: Batch) -> tuple[list[Prediction], list[Tensor]]:
        predictions, calls = layer_outputs(self._model, batch, _modules(self._requests))
        found = [request.outputs(calls) for request in self._requests]
        levels = {id(level): level for own in found for level in own} if all(found) else {}
        return predictions, list(levels.values())

    def _compare_last_image(self) -> None:
        """With a pass of its own, as the images of a batch may affect each other."""
        [prediction], levels = self._run(self._batch[len(self._batch) - 1])
        if len(levels) != len(self.maps):
            raise Inseparable
        checks = [are_close(self.maps[n][-1:], level, 1e-3) for n, level in enumerate(levels)]
        checks.append(predictions_agree(self.predictions[-1], prediction, 1e-3))
        if not torch.stack(checks).all():
            raise Inseparable


def _reads_the_image(module: nn.Module) -> bool:
    """Any other module may give a constant, such as a learned map of positions."""
    is_torchs = type(module).__module__.startswith("torch.nn.") and not any(module.children())
    return is_torchs or any(isinstance(each, nn.Conv2d) for each in module.modules())


def _form(values: Tensor) -> tuple[object, ...]:
    """The strides tell a cube whose channels were moved."""
    return values.shape, values.stride()


def _is_plain(level: Tensor, images: int) -> bool:
    """Half precision comes from a model's own autocast, which a record turns off."""
    return len(level) == images and level.dtype not in HALF_PRECISION


def _modules(requests: Sequence[Request]) -> list[str]:
    return [name for request in requests for name in request.modules]
