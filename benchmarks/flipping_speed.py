"""Replayed concept flipping against a hook and one whole forward pass a step.

python -m benchmarks.flipping_speed --data path/to/camvid
"""

import argparse
import time
from functools import partial
from pathlib import Path

import torch
from torch import nn

from conceptwatch.faithfulness.rankings import attributions
from conceptwatch.faithfulness.sampling import DEFAULT_STEPS, Curve, sampled_curves
from conceptwatch.functional.faithfulness import curve_area
from conceptwatch.model import read_inputs
from conceptwatch.relevance.explainer import Explainer, Method
from conceptwatch.relevance.flipping import Flipper
from examples.camvid import CamVid

from .camvid_models import trained
from .timing import machine, seconds


@torch.no_grad()
def naive(model, images, layer: str, order, label: int, region, counts) -> torch.Tensor:
    logits = []
    for count in counts:
        with model.get_submodule(layer).register_forward_hook(
            lambda module, args, output, count=count: output.index_fill_(1, order[:count], 0)
        ):
            logits.append(model(images)[0, label][region].mean())
    return torch.stack(logits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--every", type=int, default=3, help="take every n-th batch norm")
    options = parser.parse_args()
    model = trained("UNet", options.data)
    images = CamVid(options.data / "val")[50][0][None]
    with torch.no_grad():
        predicted = model(images).argmax(1)
    label = int(predicted.flatten().mode()[0])
    norms = [name for name, module in model.named_modules() if isinstance(module, nn.BatchNorm2d)]
    frozen, one = read_inputs(model, images, predicted, None)
    trace = Explainer(frozen, norms[1 :: options.every], Method.of(), replays=True).trace(one)
    [match] = (match for match in trace.matches if match.label == label)
    print(f"{machine()}\nlayer, channels: seconds (ours, same steps, every channel); area error")
    totals, areas = torch.zeros(3), torch.zeros(2)
    for layer, [relevance] in attributions("zplus", trace, [match], [0]).items():
        order = relevance.argsort(descending=True, stable=True)
        loop = partial(naive, model, images, layer, order, label, predicted[0] == label)
        started = time.perf_counter()
        flipper, curves = Flipper(frozen, trace, [match]), [Curve(0, relevance, False)]
        logits = partial(flipper.flipped, layer)
        sampled = sampled_curves(logits, curves, flipper.logits.tolist(), DEFAULT_STEPS)
        ours = time.perf_counter() - started
        # A naive pass costs the same whichever channels are zero.
        same = seconds(partial(loop, [1] * (min(DEFAULT_STEPS, len(relevance) - 1) + 1)))
        started = time.perf_counter()
        exact = loop(range(len(relevance) + 1))[None]
        times = torch.tensor([ours, same, time.perf_counter() - started])
        own = curve_area(torch.cat([sampled, exact]), "flipping")
        cells = ", ".join(f"{each:.2f}" for each in times)
        print(f"{layer}, {len(relevance)}: {cells}; {own[0] / own[1] - 1:+.1%} of {own[1]:.2f}")
        totals, areas = totals + times, areas + own
    print(f"at the same steps: {totals[1] / totals[0]:.1f}× faster")
    print(f"against one channel at a time: {totals[2] / totals[0]:.1f}× faster")
    print(f"error of the mean area: {areas[0] / areas[1] - 1:+.1%}")


if __name__ == "__main__":
    main()
