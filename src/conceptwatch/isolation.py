"""Keeps our passes and the caller's settings from affecting each other."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import backends, nn


@contextmanager
def isolated(device: torch.device, exact: bool = True) -> Iterator[None]:
    """Full precision, no gradients and a private random state, whatever the caller has set.

    Unless ``exact``, TF32 stays as it is. Its error of 0.1 % does not matter to a plain score, but
    signed rules divide by sums that nearly cancel, and flipping subtracts nearly equal logits.
    """
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        _without_tf32() if exact else nullcontext(),
    ):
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


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode. The flags are set directly: an overridden ``train`` may do much more."""
    flags = {module: module.training for module in model.modules()}
    try:
        for module in flags:
            module.training = False
        yield
    finally:
        for module, flag in flags.items():
            module.training = flag
