"""Sees which images the user's step passes to the network."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial, wraps
from types import MethodType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..batching import to_host
from ..isolation import private_random_state
from ..module_state import evaluating, kept_buffers
from ..tasks.forms import IMAGE_KEYS
from ..tasks.libraries import ask_libraries

Images = Tensor | Sequence[Tensor]


class _Reached(BaseException):
    """Ends a trial run. It is no ``Exception``, so that the step's own handlers let it pass."""


@dataclass
class _Calls:
    """The first module that was called with images, and the images of all its calls."""

    module: nn.Module | None = None
    images: list[Tensor] = field(default_factory=list)
    as_list: bool = False


@dataclass(eq=False)
class Step:
    """One call of ``validation_step`` or ``test_step``.

    Attributes:
        module: the user's whole module, which may have no such step.
        network: the part of it that is explained.
        name: the step's.
        batch: as the data loader gave it.
        number: the batch's index.
        loader: the data loader's index.
        loaders: how many there are.
    """

    module: nn.Module
    network: nn.Module
    name: str
    batch: Any
    number: int = 0
    loader: int = 0
    loaders: int = 1
    _calls: _Calls = field(default_factory=_Calls)
    _watching: ExitStack = field(default_factory=ExitStack)

    @property
    def place(self) -> str:
        return f"batch {self.number}" + (f" of loader {self.loader}" if self.loader else "")

    def watch(self, device: torch.device) -> None:
        """Call it before the step runs, and ``stop`` after."""
        if _is_compiled(self.module):
            # A hook would have the step compiled again.
            self.try_out(device)
        else:
            self._calls = self._watching.enter_context(self._recording(halts=False))
        self.batch = _copy(self.batch)  # The step may change it in place.

    def stop(self) -> None:
        self._watching.close()

    def try_out(self, device: torch.device) -> None:
        """Where the step cannot be watched: run it on a copy, as far as the network."""
        if (step := getattr(self.module, self.name, None)) is None:
            return
        arguments = [_copy(self.batch), self.number, self.loader]
        parameters = inspect.signature(step).parameters.values()
        if not any(each.kind == each.VAR_POSITIONAL for each in parameters):
            del arguments[len(parameters) :]
        self._calls = self._trial(partial(step, *arguments), device)

    @cached_property
    def network_input(self) -> tuple[list[Tensor], bool] | None:
        """The images, and whether they came as a list. None if it is not known."""
        calls = self._calls
        if calls.module is None:
            return None
        if type(calls.module) is not type(self.network):
            # The step went past ``forward`` to a part. That counts if ``forward`` hands images on.
            first = calls.images[0]
            given = [first.clone()] if calls.as_list else first[None].clone()
            again = self._trial(partial(self.network.forward, given), first.device)
            if again.module is not calls.module or not are_equal(again.images[:1], [first]):
                return None
        return calls.images, calls.as_list

    def _trial(self, run: Callable[[], object], device: torch.device) -> _Calls:
        # A step can need what only its own loop provides. Then nothing is learned.
        with (
            private_random_state(device),
            torch.compiler.set_stance("force_eager"),
            torch.inference_mode(),
            evaluating(self.module.modules()),
            kept_buffers(self.module),
            self._recording(halts=True) as calls,
            suppress(_Reached, Exception),
        ):
            run()
        return calls

    @contextmanager
    def _recording(self, halts: bool) -> Iterator[_Calls]:
        calls, removers = _Calls(), dict[object, Callable[[], object]]()

        def note(key: object, module: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> None:
            named = sorted(kwargs, key=lambda name: name not in IMAGE_KEYS)
            given = map(_unpacked, [*args, *map(kwargs.get, named)])
            images = next(filter(_are_images, given), None)
            if images is None or key not in removers:
                return
            # Some layers take a slower path while they have a hook.
            for other in removers.keys() - {key}:
                removers.pop(other)()
            calls.module, calls.as_list = module, not isinstance(images, Tensor)
            calls.images += [each.detach().as_subclass(Tensor).clone() for each in images]
            if halts:
                raise _Reached

        forward = self.network.forward

        # ``self.forward(images)`` passes no hook. As a method, it stays right in a deep copy.
        def noting_forward(own: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if own is not self.network:
                return type(own).forward(own, *args, **kwargs)
            note("forward", own, args, kwargs)
            return forward(*args, **kwargs)

        method = MethodType(wraps(type(self.network).forward)(noting_forward), self.network)
        patch = mock.patch.object(self.network, "forward", method)
        try:
            patch.start()
            removers["forward"] = patch.stop
            for each in self._watched():
                hook = partial(note, each)
                handle = each.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
                removers[each] = handle.remove
            yield calls
        finally:
            while removers:
                removers.popitem()[1]()

    def _watched(self) -> set[nn.Module]:
        """The network, its parts that have weights, and its copies, such as an average."""
        copies = (each for each in _eager_modules(self.module) if type(each) is type(self.network))
        parts = (m for m in _eager_modules(self.network) if next(m.parameters(), None) is not None)
        same_size = partial(_has_as_many_weights, self.network)
        found = {self.network, *parts, *filter(same_size, copies)}
        return {each for each in found if not isinstance(each, torch.jit.ScriptModule)}


def are_equal(first: Images, second: Images) -> bool:
    if [(each.dtype, each.shape) for each in first] != [(e.dtype, e.shape) for e in second]:
        return False
    pairs = zip(first, second, strict=True)
    return all(to_host([torch.isclose(a.to(b), b, 0, 0, True).all() for a, b in pairs]))


def _copy(batch: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, batch)


def _unpacked(value: Any) -> Any:
    known = ask_libraries(lambda library: library.images(value))
    return value if known is None else known["pixel_values"]


def _are_images(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(each, Tensor) and each.ndim == 3 for each in value)
    return isinstance(value, Tensor) and value.ndim == 4


def _has_as_many_weights(first: nn.Module, second: nn.Module) -> bool:
    return first is second or len([*first.parameters()]) == len([*second.parameters()]) > 0


def _eager_modules(module: nn.Module) -> list[nn.Module]:
    """Without what lies inside the wrappers that ``torch.compile`` returns."""
    return [each for name, each in module.named_modules() if "_orig_mod" not in name]


def _is_compiled(module: nn.Module) -> bool:
    """Whether the step, a function of the module's or a part was compiled in place."""
    holders = (each for each in _eager_modules(module) if "_orig_mod" not in each._modules)
    values = (value for each in (type(module), *holders) for value in vars(each).values())
    return any(inspect.isfunction(v) and hasattr(v, "_torchdynamo_orig_callable") for v in values)
