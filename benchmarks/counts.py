"""What work would cost on a GPU, counted on any device: waits, model calls, operations, bytes."""

from contextlib import ExitStack
from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

READING = frozenset(
    {"item", "tolist", "cpu", "numpy", "equal", "allclose", "__bool__", "__int__", "__float__"}
    | {"__index__", "nonzero", "unique", "unique_consecutive", "bincount", "masked_select"}
    | {"repeat_interleave", "linalg_eigh", "linalg_lstsq"}
)
HOST = torch.device("cpu")


class Reads(TorchFunctionMode):
    """Counts the calls that would make the host wait for a device.

    A tensor counts as on the device if it comes from the model, from the ``given`` tensors, or from
    a call that names a ``torch.device``, until ``cpu()`` copies it. The model's own reads, and
    those of Lightning, are not counted.

    Attributes:
        count: the reads.
        calls: the number of images in each call of the model.
    """

    def __init__(self, model, *given):
        super().__init__()
        self.count, self.calls = 0, []
        self._model, self._is_inside, self._on_device = model, False, WeakSet()
        self._mark([*model.parameters(), *model.buffers(), *given])

    def __enter__(self):
        def before(module, args, kwargs):
            self.calls.append(len(next(iter([*args, *kwargs.values()]))))
            self._is_inside = True

        def after(module, args, output):
            self._is_inside = False
            self._mark(output)

        self._hooks = ExitStack()
        self._hooks.enter_context(self._model.register_forward_pre_hook(before, with_kwargs=True))
        self._hooks.enter_context(self._model.register_forward_hook(after, always_call=True))
        return super().__enter__()

    def __exit__(self, *error):
        self._hooks.close()
        return super().__exit__(*error)

    def _mark(self, value):
        self._on_device.update(
            t.untyped_storage() for t in tree_leaves(value) if isinstance(t, Tensor)
        )

    def _is_there(self, value):
        return isinstance(value, Tensor) and value.untyped_storage() in self._on_device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        if torch._C._are_functorch_transforms_active():
            return result
        if name == "__get__" and isinstance(result, torch.device):
            # Without a GPU, only their identity tells the two devices apart.
            return result if self._is_there(args[0]) else HOST
        leaves = tree_leaves((args, kwargs))
        is_there = any(map(self._is_there, leaves))
        indices = tree_leaves(args[1]) if name == "__getitem__" else []
        by_mask = any(self._is_there(each) and each.dtype == torch.bool for each in indices)
        if is_there and (name in READING or by_mask) and not self._is_inside:
            self.count += 1
        if name == "cpu":
            return result.clone()
        if is_there or any(isinstance(each, torch.device) and each is not HOST for each in leaves):
            if name == "to" and not self._is_there(args[0]):
                result = result.clone()
            self._mark(result)
        return result

    @property
    def images(self):
        return sum(self.calls)


class Writes(TorchDispatchMode):
    """Counts the operations that compute something, and the bytes of their results."""

    operations = written = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if (
            not function.is_view
            and "empty" not in function.__name__
            and "view" not in function.__name__
        ):
            self.operations += 1
            self.written += sum(t.nbytes for t in tree_leaves(result) if isinstance(t, Tensor))
        return result
