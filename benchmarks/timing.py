"""Side-by-side timing."""

import platform
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def medians(functions: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median seconds after a warm-up. The functions take turns, so that drift hits them alike."""
    times = [{name: seconds(run) for name, run in functions.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(row[name] for row in times[1:]) for name in functions}


def megabytes(key: str) -> float:
    """One of Linux's figures for this process, such as ``VmRSS``."""
    return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    processor = names[0] if names else platform.processor()
    if DEVICE == "cuda":
        processor = f"{torch.cuda.get_device_name()} beside {processor}"
    return f"{processor}, {torch.get_num_threads()} threads, torch {torch.__version__}"
