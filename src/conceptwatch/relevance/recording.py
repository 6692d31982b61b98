"""Runs a user's model once under the recorder."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

from ..errors import SetupError
from ..isolation import full_precision
from ..model import FrozenModel
from ..tasks import Batch, Prediction
from ..tracing.recorder import Recorder
from ..tracing.tape import Node, Signature, map_nested, tensors_by_key, varies
from .outputs import gives_probabilities
from .rules.registry import module_operation

Output = TypeVar("Output")


@dataclass(frozen=True)
class Recording(Generic[Output]):
    """``calls[name]`` has, for each call of a watched module, its outputs by their key."""

    output: Output
    recorder: Recorder
    calls: dict[str, list[dict[str, Node]]]


@contextmanager
def _unfused() -> Iterator[None]:
    """Turn off the kernels that would hide several operations inside one."""
    fast_attention = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_attention)


def record(model: FrozenModel, one: Batch, watched: Sequence[str] = ()) -> Recording[Prediction]:
    """The prediction for a batch of one image, with the outputs of the ``watched`` modules."""

    def predict(image: Tensor) -> Prediction:
        return model.task.predict(model.module, image[None], one)[0]

    return record_function(model, one.images[0], predict, watched)


def records_probabilities(model: FrozenModel, one: Batch) -> bool:
    """Whether the model's scores are probabilities, by the operations that make them."""
    if model.task.probabilities is not None:
        return model.task.probabilities
    recording = record(model, one)
    return gives_probabilities(recording.recorder.node_of(recording.output.scores))


def record_function(
    model: FrozenModel, image: Tensor, run: Callable[[Tensor], Output], watched: Sequence[str]
) -> Recording[Output]:
    """Record ``run(image)``, which calls the model."""

    def recorded() -> Recording[Output]:
        copy = full_precision(image).clone()
        recorder = Recorder(copy)
        calls: dict[str, list[dict[str, Node]]] = {name: [] for name in watched}
        with ExitStack() as stack:
            stack.enter_context(_unfused())
            for name, module in model.modules.items():
                enter, leave = (
                    partial(_enter, recorder, name),
                    partial(_leave, recorder, calls.get(name)),
                )
                stack.enter_context(module.register_forward_pre_hook(enter))
                stack.enter_context(module.register_forward_hook(leave))
                if module_operation(module):
                    stack.enter_context(_as_one_operation(recorder, name, module))
            with recorder:
                return Recording(run(copy), recorder, calls)

    return model.call(recorded)


def _enter(recorder: Recorder, name: str, module: nn.Module, args: Any) -> None:
    recorder.modules.append(name)


def _leave(
    recorder: Recorder,
    calls: list[dict[str, Node]] | None,
    module: nn.Module,
    args: Any,
    output: Any,
) -> Any:
    """Marks the outputs of a watched module, which is one that has ``calls``."""
    if calls is not None:
        marked, copies = {}, {}
        for key, tensor in tensors_by_key(output).items():
            if id(tensor) not in copies and varies(recorder.node_of(tensor)):
                copies[id(tensor)], marked[key] = recorder.mark_layer(tensor)
        calls.append(marked)
        output = tree_map_only(Tensor, lambda tensor: copies.get(id(tensor), tensor), output)
    recorder.modules.pop()
    return output


@contextmanager
def _as_one_operation(recorder: Recorder, name: str, module: nn.Module) -> Iterator[None]:
    """Record a module that has a rule of its own as one operation."""
    pause = ExitStack()
    arguments: dict[str, Any] = {}

    def before(module: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> None:
        pause.enter_context(recorder.paused())
        given = {str(position): value for position, value in enumerate(args)} | dict(kwargs)
        arguments.clear()
        arguments.update({key: map_nested(v, Tensor, recorder.node_of) for key, v in given.items()})

    def after(module: nn.Module, args: Any, output: Any) -> Tensor:
        operation = module_operation(module)
        assert operation is not None
        if not isinstance(output, Tensor):
            raise SetupError(
                f"{name!r} has a registered rule but returns {type(output).__name__}. "
                "Register the rule for a module that returns one tensor."
            )
        with pause:
            output = output.clone()
            signature = Signature(module.forward, len(args))
            recorder.add_opaque(operation, signature, dict(arguments), output)
        return output

    with (
        module.register_forward_pre_hook(before, with_kwargs=True),
        module.register_forward_hook(after, prepend=True),
    ):
        yield
