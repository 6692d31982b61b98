"""Keeps our passes and the caller's settings from affecting each other."""

from __future__ import annotations

import gc
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, backends

HALF_PRECISION = (torch.float16, torch.bfloat16)


def full_precision(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_PRECISION else tensor


@contextmanager
def isolated(device: torch.device, exact: bool = True) -> Iterator[None]:
    """No autocast, no gradients and a private random state, whatever the caller has set.

    Unless ``exact``, TF32 stays as it is. Its error of 0.1 % does not matter to a plain score, but
    signed rules divide by sums that nearly cancel, and flipping subtracts nearly equal logits.
    """
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        private_random_state(device),
        nullcontext() if device.type == "cpu" else _one_host_thread(),
        _without_tf32() if exact else nullcontext(),
    ):
        yield


@contextmanager
def private_random_state(device: torch.device) -> Iterator[None]:
    """Python's, NumPy's and torch's generators are put back afterwards."""
    devices = [] if device.type == "cpu" else [device]
    with ExitStack() as restore, torch.random.fork_rng(devices, device_type=device.type):
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        yield


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """A record is thousands of small objects, which would set off searches of the whole heap."""
    with ExitStack() as restore:
        if gc.isenabled():
            restore.callback(gc.enable)
            gc.disable()
        yield


@contextmanager
def _one_host_thread() -> Iterator[None]:
    """Beside a GPU the host's tensors are small, and several threads only wait for each other."""
    threads = torch.get_num_threads()
    with ExitStack() as restore:
        if threads > 1:
            restore.callback(torch.set_num_threads, threads)
            torch.set_num_threads(1)
        yield


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Torch has two sets of flags from 2.9 on. Reading the older raises if the two disagree."""
    newer = []
    if torch.__version__ >= "2.9":
        cudnn: Any = backends.cudnn
        newer = [backends.cuda.matmul, backends.mkldnn.matmul, cudnn.conv, cudnn.rnn]  # type: ignore[attr-defined]
    with ExitStack() as restore:
        for owner in newer:
            restore.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
        with suppress(RuntimeError):
            restore.callback(
                torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()
            )
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            restore.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        for owner in newer:
            owner.fp32_precision = "ieee"
        yield
