"""How the verdicts on NWPU VHR-10 change with the seed, and with outlines in place of boxes.

python -m benchmarks.vhr10_seeds --data path/to/vhr10
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch

import conceptwatch as cw
from examples.camvid import read_class_names

from .timing import machine
from .vhr10 import MODELS, load


def cell(verdicts) -> str:
    figures = " ".join(f"{each.reliance:.2f}" for each in verdicts)
    tests = {each.test for each in verdicts} - {"background"}
    tests |= {"phantom" for each in verdicts if each.has_phantom}
    return ", ".join(["/".join(each.status for each in verdicts), figures, *sorted(tests)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="0 is for tuning")
    parser.add_argument("--bf16", action="store_true", help="mixed precision, which is quicker")
    options = parser.parse_args()
    names, reliances = read_class_names(options.data), {}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(machine())
    for name in options.models:
        net, loader = load(options.data, name)
        net, batches = net.to(device, memory_format=torch.channels_last), list(loader)
        started = time.perf_counter()
        with torch.autocast(device, torch.bfloat16, options.bf16):
            runs = [cw.audit(net, batches, names, concepts=False, seed=s) for s in options.seeds]
        print(f"\n{name}: {(time.perf_counter() - started) / len(runs):.0f} s a seed")
        for own in zip(*(run.verdicts for run in runs), strict=True):
            print(f"| {own[0].name} | {cell(own)} | {own[0].reason} |", flush=True)
            reliances.setdefault(own[0].name, {})[name] = np.mean([v.reliance for v in own])
    for name, own in reliances.items():
        if {"fcos", "fcos-outlines"} <= own.keys():
            print(f"{name}: boxes minus outlines {own['fcos'] - own['fcos-outlines']:+.2f}")


if __name__ == "__main__":
    main()
