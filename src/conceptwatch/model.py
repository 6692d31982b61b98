"""Runs a user's model, and leaves it exactly as it was."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property, partial
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn.parameter import is_lazy

from .batching import MOST_IMAGES, BatchSize
from .distributed import Ranks
from .errors import SetupError
from .isolation import HALF_PRECISION, full_precision, isolated
from .module_state import evaluating
from .tasks import Batch, Prediction, Task
from .tasks.infer import check_task, infer_task
from .tasks.logits import SeveralHeads
from .tracing.operations import FullPrecision
from .tracing.recorder import Recorder

Result = TypeVar("Result")
#: Makes the context in which the user's own passes run, such as an autocast.
Precision = Callable[[], AbstractContextManager[Any]]

# In one pass. A CPU is slower with more, which leave its cache.
_CPU_PIXELS, _GPU_PIXELS = 2**17, 2**24
_COMPARED_BOXES = 10


class _Caller(nn.Module):
    """Lets ``functional_call`` lend its tensors to any function that uses the model."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


class FrozenModel:
    """A model in evaluation mode, whose weights stay the same for as long as this is used.

    Args:
        module: the user's network.
        task: reads its output.
        device: where the images are.
        precision: the run's own precision. By default the caller's autocast, if there is one.
        check_interrupt: called before each piece of work. It raises to end a measurement.
    """

    def __init__(
        self,
        module: nn.Module,
        task: Task,
        device: torch.device,
        precision: Precision | None = None,
        check_interrupt: Callable[[], None] = lambda: None,
    ) -> None:
        self.module, self.task, self.device = module, task, device
        self.modules = dict(module.named_modules())
        for name, each in self.modules.items():
            if isinstance(each, torch.jit.ScriptModule):
                raise SetupError(
                    f"{name or 'The model'} is a TorchScript module, whose layers cannot be "
                    "watched. Use the module that it was scripted or traced from."
                )
        self._precision = precision or _present_autocast(device)
        self._check_interrupt, self._caller = check_interrupt, _Caller(module)
        self._is_halved = any(each.dtype in HALF_PRECISION for each in module.parameters())
        self._is_running = False
        # Some models take only one image at a time, and fail on more.
        self._batch_size = BatchSize(sys.maxsize, also=(SetupError,))

    def call(
        self, function: Callable[[], Result], exact: bool = True, tf32: bool = False
    ) -> Result:
        """``function()``, which may run the model.

        ``exact`` means float32 or more. Then TF32 is off, unless ``tf32`` leaves it as it is.
        """
        self._check_interrupt()
        if self._is_running:
            return function()
        tensors = self._exact_tensors if exact else self._buffers
        with (
            isolated(self.device, exact and not tf32),
            evaluating(self.modules.values()),
            torch.compiler.set_stance("force_eager"),
            FullPrecision() if exact and self._is_halved else nullcontext(),
        ):
            try:
                self._is_running = True
                result: Result = torch.func.functional_call(self._caller, tensors, (function,))
            finally:
                self._is_running = False
        return result

    def predict(self, batch: Batch, exact: bool = True) -> Iterator[Prediction]:
        """One prediction for each of these images of one size. Too large a batch is halved.

        Unless ``exact``, the model runs in the run's own precision.
        """

        def run(part: Batch) -> list[Prediction]:
            convert = full_precision if exact else torch.as_tensor
            with nullcontext() if exact else self._precision():
                with suppress(SeveralHeads):
                    return self.task.predict(self.module, convert(part.stacked()), part)
                with Recorder(images := convert(part.stacked())):
                    return self.task.predict(self.module, images, part)

        def work(places: slice) -> list[Prediction]:
            return self.call(partial(run, batch[places]), exact)

        return chain.from_iterable(self._batch_size.map(work, len(batch)))

    @property
    def most_images(self) -> int:
        """That the model is known to take at once."""
        return self._batch_size.size

    def images_at_once(self, size: tuple[int, int]) -> int:
        """How many images of this size make a good batch on this device."""
        pixels = _CPU_PIXELS if self.device.type == "cpu" else _GPU_PIXELS
        return max(1, min(MOST_IMAGES, pixels // math.prod(size)))

    def check_batching(self, one: Batch) -> None:
        """From now on, run one image at a time if the images of a batch affect each other."""
        [image] = one.images
        pair = one.with_images(torch.stack([image, (image.flip(-1) / 2).to(image.dtype)]))
        pairs = zip([*self.predict(pair)], [next(self.predict(each)) for each in pair], strict=True)
        if not torch.stack([predictions_agree(*each, 1e-3) for each in pairs]).all():
            self._batch_size.size = 1

    def use_buffers_of_rank_0(self, ranks: Ranks) -> None:
        """After a training step each rank has its own batch-norm statistics. Rank 0's are saved."""
        if ranks.world_size > 1:
            own = self._buffers if ranks.rank == 0 else {}
            for name, values in ranks.gather(lambda: {k: v.cpu() for k, v in own.items()})[
                0
            ].items():
                self._buffers[name] = values.to(self._buffers[name].device)

    @cached_property
    def parameter_memory(self) -> set[UntypedStorage]:
        """Where the weights of an exact pass lie."""
        tensors = chain(self.module.parameters(), self._exact_tensors.values())
        return {tensor.untyped_storage() for tensor in tensors if not is_lazy(tensor)}

    @cached_property
    def _buffers(self) -> dict[str, Tensor]:
        """Copies, since a model may update its buffers even in evaluation mode."""
        with torch.inference_mode(False), torch.no_grad():
            return {
                name: buffer.clone()
                for name, buffer in self._caller.named_buffers()
                if not is_lazy(buffer)
            }

    @cached_property
    def _exact_tensors(self) -> dict[str, Tensor]:
        parameters = self._caller.named_parameters()
        halved = {
            name: each
            for name, each in parameters
            if each.dtype in HALF_PRECISION and not is_lazy(each)
        }
        with torch.inference_mode(False), torch.no_grad():
            return {k: full_precision(v.detach()) for k, v in (halved | self._buffers).items()}


def _present_autocast(device: torch.device) -> Precision:
    # With its cache, weights that we cast without gradients would be used in training.
    dtype, enabled = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
    return partial(torch.autocast, device.type, dtype, enabled, cache_enabled=False)


def predictions_agree(first: Prediction, second: Prediction, tolerance: float) -> Tensor:
    """Rounding can add or drop a detector's weakest boxes, so only its best are compared."""
    ours, theirs = first.scores, second.scores
    if first.holds_probabilities:
        ours, theirs = (each.sort(descending=True)[0][:_COMPARED_BOXES] for each in (ours, theirs))
    return are_close(ours, theirs, tolerance)


def are_close(ours: Tensor, theirs: Tensor, tolerance: float) -> Tensor:
    """Within this share of the largest value. It does not wait for the device."""
    if ours.shape != theirs.shape or not ours.numel():
        return torch.full((), ours.shape == theirs.shape, device=ours.device)
    difference = (ours - theirs).nan_to_num_(0).abs_().max()
    is_alike = difference <= tolerance * theirs.nan_to_num(0, 0, 0).abs_().max()
    return is_alike & (ours.isnan() == theirs.isnan()).all()


def read_inputs(module: Any, images: Any, targets: Any, task: Any) -> tuple[FrozenModel, Batch]:
    """The arguments that the package's functions have in common."""
    check_module(module)
    check_task(task)
    task = task or infer_task(targets, module)
    batch = task.parse(images, targets)
    if not batch:
        raise SetupError("There are no images to explain.")
    return FrozenModel(module, task, batch.device), batch


def check_module(module: Any) -> None:
    if not isinstance(module, nn.Module):
        raise SetupError(f"model must be a torch.nn.Module, not {type(module).__name__}.")
