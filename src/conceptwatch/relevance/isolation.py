"""Keeps our passes and the caller's settings from affecting each other."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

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
    # From torch 2.9 on, reading the older flag raises if anyone has set the newer one.
    flag, off = ("fp32_precision", "ieee") if torch.__version__ >= "2.9" else ("allow_tf32", False)
    owners = [backends.cuda.matmul, backends.cudnn]
    if flag == "fp32_precision":
        owners = [backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul]  # type: ignore[attr-defined]
    with ExitStack() as restore:
        for owner in owners:
            restore.callback(setattr, owner, flag, getattr(owner, flag))
            setattr(owner, flag, off)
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
