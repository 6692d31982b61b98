"""How far TF32 moves the context scores of trained networks. Its rounding is imitated on the CPU.

python -m benchmarks.tf32 --data path/to/vhr10
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import conceptwatch as cw

from .vhr10 import MODELS, load

# Of each operation, the places of the arguments that it multiplies.
FACTORS = {"convolution": (0, 1), "convolution_backward": (0, 1, 2), "addmm": (1, 2)}
FACTORS |= {"mm": (0, 1), "bmm": (0, 1)}


def rounded(values):
    """To the 10 bits of TF32's mantissa."""
    return ((values.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)


class TF32(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ == "conv2d":
            with self:
                return function.decompose(*args, **kwargs or {})
        places = FACTORS.get(function.overloadpacket.__name__, ())
        self.count += bool(places)
        given = (rounded(each) if place in places else each for place, each in enumerate(args))
        return function(*given, **kwargs or {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    data = parser.parse_args().data
    for name in MODELS[:2]:
        net, batches = load(data, name)
        images, targets = batches.collate_fn([batches.dataset[n] for n in range(0, 300, 75)])
        explain = partial(cw.explain, net, images, targets)
        exact = explain()
        with TF32() as mode:
            moved = explain()
        print(f"{name}: {len(exact.objects)} objects, {mode.count} rounded products")
        for layer, scores in exact.context.items():
            errors = (moved.context[layer] - scores).abs().nan_to_num()
            shares = cw.functional.relevance_share(exact.relevance[layer])
            mean = float((errors * shares).sum(1).max())
            print(
                f"  {layer}: {int((errors >= 0.01).sum())} of {errors.numel()} scores move by 0.01;"
                f" most {errors.max():.4f}; an object's mean by relevance, at most {mean:.4f}"
            )


if __name__ == "__main__":
    main()
