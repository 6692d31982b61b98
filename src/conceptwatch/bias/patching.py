"""Activation patching: a foreign image's pass with some concepts as they were on its control."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..batching import BatchSize, on_device, recorded_pixels
from ..isolation import full_precision
from ..tasks import Batch
from .donors import Swap
from .pixels import as_floats, as_type
from .swapper import Swapper

#: A layer, and some of its channels.
Patch = tuple[str, Sequence[int]]
#: (layer, its output) → what the model goes on with.
_Hook = Callable[[str, Tensor], Tensor]
# The points between the two images at which the gradient is taken.
_PATH = (1 / 8, 3 / 8, 5 / 8, 7 / 8)


class Patcher:
    """``layers`` has the channel axis of each module that can be patched."""

    def __init__(self, swapper: Swapper, layers: Mapping[str, int]) -> None:
        self._swapper, self._model, self._layers = swapper, swapper.model, layers
        # The same swaps are patched several times.
        self._compose = cache(swapper.compose)
        self._foreign_scores: dict[tuple[Swap, ...], Tensor] = {}

    def estimates(self, swaps: Sequence[Swap]) -> dict[str, Tensor]:
        """For each concept, about what it would restore: its difference times its mean gradient."""

        def work(control: Batch, foreign: Batch, own: Sequence[Swap]) -> Tensor:
            differences = self._outputs(control, own, self._layers)[1]
            for name, outputs in self._outputs(foreign, own, self._layers)[1].items():
                torch._foreach_sub_(differences[name], outputs)
            ends, totals = [as_floats(each.stacked()) for each in (foreign, control)], []
            for share in _PATH:
                images = as_type(ends[0].lerp(ends[1], share), foreign.images[0].dtype)
                gradients = self._gradients(
                    Batch(images, foreign.annotations, foreign.as_list), own
                )
                sums = [self._by_channel(k, differences[k], gradients[k]) for k in self._layers]
                widths[:] = map(len, sums)
                totals.append(torch.cat(sums))
            return torch.stack(totals).mean(0)

        widths: list[int] = []
        total = self._summed(work, swaps).nan_to_num(0, 0, 0)
        return dict(zip(self._layers, total.split(widths), strict=True))

    def restored(self, swaps: Sequence[Swap], patches: Sequence[Patch]) -> list[float]:
        """For each patch, the share of these swaps' loss that comes back with it."""

        def work(control: Batch, foreign: Batch, own: Sequence[Swap]) -> Tensor:
            score, kept = self._outputs(control, own, dict.fromkeys(name for name, _ in patches))
            if (key := tuple(own)) not in self._foreign_scores:
                self._foreign_scores[key] = self._scores(foreign, own, {}, _as_it_is)
            scores = [score, self._foreign_scores[key]]
            for name, channels in patches:
                patch = partial(self._patched, iter(kept[name]), channels)
                scores.append(self._scores(foreign, own, [name], patch))
            return torch.stack(scores).sum(1)

        control, foreign, *patched = self._summed(work, swaps)
        return [float((score - foreign) / (control - foreign)) for score in patched]

    def _summed(
        self, work: Callable[[Batch, Batch, Sequence[Swap]], Tensor], swaps: Sequence[Swap]
    ) -> Tensor:
        def run(own: Sequence[Swap], part: slice) -> Tensor:
            swapped = self._compose(tuple(swap.spec for swap in own[part]))
            return self._model.call(
                partial(work, swapped.control, swapped.foreign, own[part]), tf32=True
            )

        totals: list[Tensor] = []
        for own in self._swapper.batches(swaps, lambda swap: swap.spec.source, 1):
            height, width = self._swapper.sample.info[own[0].spec.source].size
            fitting = max(1, recorded_pixels(self._model.device) // (height * width))
            size = BatchSize(min(fitting, self._model.most_images))
            totals += size.map(partial(run, own), len(own))
        return torch.stack(totals).sum(0).cpu()

    def _scores(self, batch: Batch, swaps: Sequence[Swap], layers: Any, hook: _Hook) -> Tensor:
        def changed(name: str, module: nn.Module, args: Any, output: Any) -> Any:
            is_values = Tensor.is_floating_point
            return tree_map_only(Tensor, lambda t: hook(name, t) if is_values(t) else t, output)

        model, probabilities = self._model, self._swapper.probabilities
        with ExitStack() as hooks:
            for name in layers:
                hooks.enter_context(
                    model.modules[name].register_forward_hook(partial(changed, name))
                )
            predictions = model.task.predict(model.module, full_precision(batch.stacked()), batch)
        rows = zip(predictions, batch.annotations, swaps, strict=True)
        return torch.cat([model.task.score(p, a, [s.slot], probabilities) for p, a, s in rows])

    def _outputs(
        self, batch: Batch, swaps: Sequence[Swap], layers: Any
    ) -> tuple[Tensor, dict[str, list[Tensor]]]:
        outputs: dict[str, list[Tensor]] = {name: [] for name in layers}

        def keep(name: str, output: Tensor) -> Tensor:
            with torch.inference_mode(False):
                outputs[name].append(output.clone())
            return output

        return self._scores(batch, swaps, layers, keep), outputs

    def _gradients(self, batch: Batch, swaps: Sequence[Swap]) -> dict[str, list[Tensor]]:
        """Of the scores' logits, which do not level off as the scores do."""
        outputs: dict[str, list[Tensor]] = {name: [] for name in self._layers}

        def keep(name: str, output: Tensor) -> Tensor:
            # A backbone may run without gradients, and the rest may write in place.
            with torch.inference_mode(False), torch.enable_grad():
                outputs[name].append(
                    output if output.requires_grad else output.clone().requires_grad_()
                )
                return outputs[name][-1].clone()

        with torch.enable_grad():
            total = self._scores(batch, swaps, self._layers, keep).logit(1e-6).sum()
            inputs = [each for own in outputs.values() for each in own]
            total = total if total.requires_grad else inputs[0].sum() * 0
            found = iter(torch.autograd.grad(total, inputs, materialize_grads=True))
        return {name: [next(found) for _ in own] for name, own in outputs.items()}

    def _by_channel(self, name: str, differences: list[Tensor], gradients: list[Tensor]) -> Tensor:
        products = (a * b for a, b in zip(differences, gradients, strict=True))
        moved = (each.movedim(self._layers[name], 0)[..., None] for each in products)
        return torch.stack([each.sum(list(range(1, each.ndim))) for each in moved]).sum(0)

    def _patched(
        self, kept: Iterator[Tensor], channels: Sequence[int], name: str, output: Tensor
    ) -> Tensor:
        places, axis = on_device(channels, output.device), self._layers[name]
        return output.index_copy(axis, places, next(kept).index_select(axis, places))


def _as_it_is(name: str, output: Tensor) -> Tensor:
    return output
