"""Runs a user's model once under the recorder, and leaves it exactly as it was."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

from ..errors import SetupError
from ..isolation import evaluating, isolated
from ..tasks import Prediction, Sample, Task
from ..tracing.recorder import HALF_PRECISION, FullPrecision, Recorder
from ..tracing.tape import Node, Signature, map_nested, tensors_by_key, varies
from .recipe import Recipe, Rule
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
        with sdpa_kernel(SDPBackend.MATH), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_attention)


def full_precision(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_PRECISION else tensor


class _Caller(nn.Module):
    """Lets ``functional_call`` lend its tensors to any function that uses the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


class Subject:
    """A model whose weights stay the same for as long as this object is used."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.modules = dict(model.named_modules())
        for name, module in self.modules.items():
            if isinstance(module, torch.jit.ScriptModule):
                raise SetupError(
                    f"{name or 'The model'} is a TorchScript module, whose layers cannot be "
                    "watched. Use the module that it was scripted or traced from."
                )
        self._caller = _Caller(model)
        parameters = dict(self._caller.named_parameters())
        # Buffers are copied because a model may update them even in evaluation mode.
        with torch.inference_mode(False), torch.no_grad():
            self._substitutes = {
                name: parameter.detach().float()
                for name, parameter in parameters.items()
                if parameter.dtype in HALF_PRECISION
            } | {name: full_precision(b).clone() for name, b in self._caller.named_buffers()}
        self._is_halved = any(each.dtype in HALF_PRECISION for each in parameters.values())
        self._parameter_memory = {
            tensor.untyped_storage() for tensor in (parameters | self._substitutes).values()
        }
        self._recipes: dict[Rule, Recipe] = {}

    def recipe(self, rule: Rule) -> Recipe:
        """All who use one rule share its prepared weights."""
        return self._recipes.setdefault(rule, Recipe(rule, self._parameter_memory))

    def call(
        self, function: Callable[[], Output], device: torch.device, exact: bool = True
    ) -> Output:
        """``function()``, during which the model runs as it does in ``record``, but unrecorded."""
        with (
            isolated(device, exact),
            evaluating(self.model),
            torch.compiler.set_stance("force_eager"),
            FullPrecision() if self._is_halved else nullcontext(),
        ):
            result: Output = torch.func.functional_call(
                self._caller, self._substitutes, (function,)
            )
        return result

    def predict(self, task: Task, sample: Sample, image: Tensor | None = None) -> Prediction:
        """Inside ``call``: the answer for the sample, or for another ``image`` in its place."""
        pixels = full_precision(sample.image if image is None else image)
        return task.predict(self.model, pixels.clone(), sample)

    def record(
        self, image: Tensor, run: Callable[[Tensor], Output], watched: Sequence[str]
    ) -> Recording[Output]:
        """Record ``run(image)``, marking the outputs of the ``watched`` modules."""
        image = full_precision(image.as_subclass(Tensor)).clone()
        recorder = Recorder(image)
        calls: dict[str, list[dict[str, Node]]] = {name: [] for name in watched}

        def recorded() -> Output:
            with recorder:
                return run(image)

        with ExitStack() as stack:
            stack.enter_context(evaluating(self.model))
            stack.enter_context(_unfused())
            for name, module in self.modules.items():
                hooks = _ModuleHooks(recorder, name, calls.get(name))
                stack.callback(module.register_forward_pre_hook(hooks.enter).remove)
                stack.callback(module.register_forward_hook(hooks.leave, with_kwargs=True).remove)
                if module_operation(module):
                    stack.enter_context(hooks.opaque(module))
            output = torch.func.functional_call(self._caller, self._substitutes, (recorded,))
        return Recording(output, recorder, calls)


class _ModuleHooks:
    """Tells the recorder which module is running, and marks a watched module's outputs."""

    def __init__(self, recorder: Recorder, name: str, calls: list[dict[str, Node]] | None) -> None:
        self.recorder, self.name, self.calls = recorder, name, calls

    def enter(self, module: nn.Module, args: Any) -> None:
        self.recorder.modules.append(self.name)

    def leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if self.calls is not None:
            marked, copies = {}, {}
            for key, tensor in tensors_by_key(output).items():
                if id(tensor) not in copies and varies(self.recorder.node_of(tensor)):
                    copies[id(tensor)], marked[key] = self.recorder.mark_layer(tensor)
            self.calls.append(marked)
            output = tree_map_only(Tensor, lambda tensor: copies.get(id(tensor), tensor), output)
        self.recorder.modules.pop()
        return output

    @contextmanager
    def opaque(self, module: nn.Module) -> Iterator[None]:
        """Record a module that has a rule of its own as one operation."""
        pause = ExitStack()
        arguments: dict[str, Any] = {}

        def before(module: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> None:
            pause.enter_context(self.recorder.paused())
            given = {str(position): value for position, value in enumerate(args)} | dict(kwargs)
            arguments.clear()
            arguments.update(
                {key: map_nested(v, Tensor, self.recorder.node_of) for key, v in given.items()}
            )

        def after(module: nn.Module, args: Any, output: Any) -> Tensor:
            name = module_operation(module)
            assert name is not None
            if not isinstance(output, Tensor):
                raise SetupError(
                    f"{self.name!r} has a registered rule but returns {type(output).__name__}. "
                    "Register the rule for a module that returns one tensor."
                )
            with pause:
                output = output.clone()
                signature = Signature(module.forward, len(args))
                self.recorder.add_opaque(name, signature, dict(arguments), output)
            return output

        with (
            module.register_forward_pre_hook(before, with_kwargs=True),
            module.register_forward_hook(after, prepend=True),
        ):
            yield
