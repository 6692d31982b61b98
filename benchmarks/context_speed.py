"""One-pass context scores against zennit-crp and against a plain forward pass.

python -m benchmarks.context_speed
"""

import argparse
import copy
from functools import partial

import torch
from crp.attribution import CondAttribution
from torch import nn
from zennit.canonizers import SequentialMergeBatchNorm
from zennit.composites import EpsilonPlusFlat

from . import zoo
from .timing import machine, medians, seconds

CONCEPTS = 50
BATCH_SIZES = (1, 2, 5, 10, 25, 50)
LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}


def zennit_scores(model, images, start, background, concepts, batch_size):
    """One forward pass a layer, then one backward pass for each batch of concepts."""
    attribution = CondAttribution(model)
    composite = EpsilonPlusFlat(canonizers=[SequentialMergeBatchNorm()])
    label, scores = int(start.sum((0, 2, 3)).argmax()), {}
    for layer, channels in concepts.items():
        batches = attribution.generate(
            images.clone().requires_grad_(),
            [{layer: [channel], "y": [label]} for channel in channels],
            composite,
            init_rel=lambda output: start.expand_as(output),
            batch_size=batch_size,
            verbose=False,
        )
        heatmaps = torch.cat([batch.heatmap.detach() for batch in batches]).clamp(min=0)
        scores[layer] = (heatmaps * background).sum((1, 2)) / heatmaps.sum((1, 2))
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    torch.set_num_threads(parser.parse_args().threads)

    case = zoo.build("UNet, VGG13-BN", (128, 128))
    convolutions = [n for n, m in case.model.named_modules() if isinstance(m, nn.Conv2d)]
    crowded = zoo.build("UNet, VGG13-BN", (128, 128), objects=4)
    ten = [name for name in convolutions if name.startswith("encoder")]
    three = ten[1::4]
    result = case.explain(layers=ten)
    [found] = result.objects
    concepts = {name: result.relevance[name][0].topk(CONCEPTS).indices.tolist() for name in three}
    logits = case.forward()
    start = torch.zeros_like(logits)
    start[:, found.label] = logits.argmax(1) == found.label

    def reference(layout, batch_size, chosen):
        model = copy.deepcopy(case.model).to(memory_format=LAYOUTS[layout])
        return partial(zennit_scores, model, case.images, start, ~found.region, chosen, batch_size)

    print(machine())
    trials = {}
    for layout in LAYOUTS:
        for size in BATCH_SIZES:
            trials[layout, size] = seconds(reference(layout, size, {three[1]: concepts[three[1]]}))
            print(f"  zennit-crp, 1 layer, {layout}, {size} a batch: {trials[layout, size]:.2f} s")
    best = min(trials, key=trials.get)
    theirs = reference(*best, concepts)
    difference = max(
        (result.context[name][0, concepts[name]] - scores).abs().max()
        for name, scores in theirs().items()
    )
    times = {
        **medians({"zennit": theirs}, rounds=3),
        **medians(
            {
                "forward": case.forward,
                "three": partial(case.explain, layers=three),
                "ten": partial(case.explain, layers=ten),
                "default": case.explain,
                "crowded": partial(crowded.explain, layers=ten),
                "crowded default": crowded.explain,
            },
            rounds=30,
        ),
    }
    channels = sum(result.context[name].shape[1] for name in ten)
    print(f"plain forward pass: {times['forward'] * 1e3:.0f} ms")
    print(f"{CONCEPTS} concepts in each of {three}:")
    print(f"  zennit-crp ({best[0]}, batches of {best[1]}): {times['zennit']:.2f} s")
    print(f"  conceptwatch: {times['three']:.3f} s, {times['zennit'] / times['three']:.0f}× faster")
    print(f"  largest difference between the scores: {difference:.1e}")
    objects = len(crowded.explain().objects)
    for title, one, several in (
        (f"all {channels} concepts of 10 encoder layers", "ten", "crowded"),
        ("the three default layers", "default", "crowded default"),
    ):
        print(
            f"{title}, in forward passes an object: {times[one] / times['forward']:.1f} alone, "
            f"{times[several] / times['forward'] / objects:.1f} with {objects} in the image"
        )


if __name__ == "__main__":
    main()
