"""Runs a user's model once under the recorder."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import _get_current_dispatch_mode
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
Calls = dict[str, list[dict[str, Node]]]


@dataclass(frozen=True)
class Recording(Generic[Output]):
    """``calls[name]`` has, for each call of a watched module, its outputs by their key.

    A ``survey`` also has ``makers``: as each call ends, its module, its number and the outputs that
    it did not just hand on.
    """

    output: Output
    recorder: Recorder
    calls: Calls
    makers: Sequence[tuple[str, int, dict[str, Node]]] = ()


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


def record(
    model: FrozenModel, batch: Batch, watched: Sequence[str] = (), tf32: bool = False
) -> Recording[list[Prediction]]:
    """The predictions for images of one size, with the outputs of the ``watched`` modules."""
    predict = partial(model.task.predict, model.module, batch=batch)
    return record_function(model, batch.stacked(), predict, watched, tf32)


def survey(model: FrozenModel, one: Batch) -> Recording[list[Prediction]]:
    """With the outputs of all modules, as they are. Unlike watched ones, they may share a node."""
    calls: Calls = {name: [] for name in model.modules}
    makers, starts = [], list[int]()

    def note(recorder: Recorder, name: str, module: nn.Module, args: Any, output: Any) -> None:
        nodes = {key: recorder.node_of(each) for key, each in tensors_by_key(output).items()}
        calls[name].append({key: node for key, node in nodes.items() if varies(node)})
        start = starts.pop()
        made = {key: node for key, node in calls[name][-1].items() if node.index >= start}
        makers.append((name, len(calls[name]), made))

    def predict(images: Tensor) -> list[Prediction]:
        recorder = cast(Recorder, _get_current_dispatch_mode())
        with ExitStack() as hooks:
            for name, module in model.modules.items():
                hooks.enter_context(
                    module.register_forward_pre_hook(lambda *_: starts.append(recorder.count))
                )
                hooks.enter_context(module.register_forward_hook(partial(note, recorder, name)))
            return model.task.predict(model.module, images, one)

    return replace(record_function(model, one.stacked(), predict, ()), calls=calls, makers=makers)


def records_probabilities(model: FrozenModel, one: Batch) -> bool:
    """Whether the model's scores are probabilities, by the operations that make them."""
    if model.task.probabilities is not None or model.task.has_boxes:
        return model.task.probabilities is not False
    recording = record(model, one)
    return gives_probabilities(recording.recorder.node_of(recording.output[0].scores))


def layer_outputs(
    model: FrozenModel, batch: Batch, watched: Sequence[str], tf32: bool = False
) -> tuple[list[Prediction], dict[str, list[dict[str, Tensor]]]]:
    """One plain pass. The outputs are arranged like a recording's ``calls``."""
    calls: dict[str, list[dict[str, Tensor]]] = {name: [] for name in watched}

    def keep(name: str, module: nn.Module, args: Any, output: Any) -> None:
        clone = cache(torch.clone)
        calls[name].append({key: clone(each) for key, each in tensors_by_key(output).items()})

    with ExitStack() as hooks:
        hooks.enter_context(_unfused())
        for name in calls:
            hooks.enter_context(model.modules[name].register_forward_hook(partial(keep, name)))
        return model.call(lambda: list(model.predict(batch)), tf32=tf32), calls


def record_function(
    model: FrozenModel,
    images: Tensor,
    run: Callable[[Tensor], Output],
    watched: Sequence[str],
    tf32: bool = False,
) -> Recording[Output]:
    """Record ``run(images)``, which calls the model."""

    def recorded() -> Recording[Output]:
        copy = full_precision(images).clone()
        recorder = Recorder(copy)
        calls: Calls = {name: [] for name in watched}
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

    return model.call(recorded, tf32=tf32)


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
