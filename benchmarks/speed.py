"""Times every public function and monitor on whichever device there is, with the peers beside them.

python -m benchmarks.speed

The thin networks are bound by the host, as real ones are on a GPU. All weights are random.
"""

import argparse
import logging
import tempfile
import warnings
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial

import torch
from pytorch_grad_cam import EigenCAM, GradCAM, ScoreCAM
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader

import conceptwatch as cw

from . import thin_models, zoo
from .context_speed import zennit_scores
from .counts import Writes
from .timing import DEVICE, machine, medians
from .watching import validate

# A network, its images' size, their number, and the layer to map and flip.
INPUTS = {
    "thin UNet": ("UNet", thin_models.SIZE, 32, "decoder.blocks.2"),
    "thin RetinaNet": ("RetinaNet", thin_models.SIZE, 32, "backbone.fpn.layer_blocks.0"),
    "thin SegFormer": ("SegFormer", thin_models.SIZE, 32, "decode_head.activation"),
    "small": ("UNet, ResNet-18", (128, 128), 16, "decoder.blocks.2"),
    "small detector": ("YOLOv6n", (128, 128), 16, "model.4"),
    "large": ("LR-ASPP, MobileNetV3", (512, 1024), 4, "backbone.4"),
    "larger": ("DeepLabV3+, ResNet-50", (512, 1024), 16, "decoder.block2"),
    "larger detector": ("RetinaNet", (400, 400), 16, "backbone.fpn.layer_blocks.0"),
}
CONCEPTS = 50


def case_for(name: str) -> zoo.Case:
    network, size, count, _ = INPUTS[name]
    if name.startswith("thin"):
        case = thin_models.build(network, count)
    else:
        case = zoo.labelled(zoo.build(network, size).model, size, count, objects=4)
    images, targets = tree_map(lambda each: each.to(DEVICE), (case.images, case.targets))
    return zoo.Case(case.model.to(DEVICE), images, targets, case.task)


def first(case: zoo.Case, count: int) -> zoo.Case:
    return replace(case, images=case.images[:count], targets=case.targets[:count])


def ours(case: zoo.Case, layer: str, folder: str) -> dict:
    """By name: a call, and the number of its images."""
    count, few = len(case.images), first(case, 2)
    given = (case.model, case.images, case.targets)
    loader = DataLoader([(case.images, case.targets)], None)

    def monitor(kind):
        validate(case.model, loader, kind(task=case.task), default_root_dir=folder)
        case.model.to(DEVICE)

    def cam(method, images):
        return partial(method, case.model, images, layer, task=case.task), len(images)

    def of_few(function, *layers):
        return partial(function, few.model, few.images, few.targets, *layers, task=case.task), 2

    calls = {
        "lone forward passes": (lambda: [first(case, 1).forward() for _ in range(count)], count),
        "one forward pass of the batch": (case.forward, count),
        "explain": (case.explain, count),
        "flip_curves": of_few(cw.flip_curves, layer),
        "perturb_backgrounds": of_few(cw.perturb_backgrounds, layer),
        "swap_backgrounds": (partial(cw.swap_backgrounds, *given, task=case.task), count),
        "grad_cam": cam(cw.cam.grad_cam, case.images),
        "eigen_cam": cam(cw.cam.eigen_cam, case.images),
        "lrp": cam(cw.cam.lrp, case.images),
        "score_cam": cam(cw.cam.score_cam, case.images[:1]),
        "audit": (partial(cw.audit, case.model, loader, task=case.task), count),
    }
    if isinstance(case.task, cw.Detection):
        calls["crown_cam"] = cam(cw.cam.crown_cam, case.images[:1])
    for kind in (cw.ContextBiasMonitor, cw.FaithfulnessMonitor, cw.CAMMonitor):
        calls[kind.__name__] = partial(monitor, kind), count
    return calls


def peers(case: zoo.Case, layer: str) -> dict:
    """They need a model that returns logits, and zennit-crp one that is built of modules."""
    if not isinstance(logits := first(case, 1).forward(), torch.Tensor):
        return {}
    label = int(logits.argmax(1).flatten().mode()[0])
    region = logits[0].argmax(0) == label

    def cam(kind, images):
        images = images.clone().requires_grad_(kind is GradCAM)
        with kind(case.model, [case.model.get_submodule(layer)]) as method:
            method(images, [lambda output: output[label][region].mean()] * len(images))

    calls = {
        f"pytorch-grad-cam's {kind.__name__}": (partial(cam, kind, images), len(images))
        for kind, images in ((GradCAM, case.images), (EigenCAM, case.images[:1]))
    }
    calls["pytorch-grad-cam's ScoreCAM"] = partial(cam, ScoreCAM, case.images[:1]), 1
    start = torch.zeros_like(logits).index_put_(
        (torch.tensor(0), torch.tensor(label)), region * 1.0
    )
    widths = {k: v.shape[1] for k, v in first(case, 1).explain().relevance.items()}
    concepts = {name: list(range(min(CONCEPTS, width))) for name, width in widths.items()}
    zennit = partial(zennit_scores, case.model, case.images[:1], start, ~region, concepts, 10)
    return calls | {
        f"zennit-crp, one object, {sum(map(len, concepts.values()))} scores": (zennit, 1)
    }


def bytes_in_passes(case: zoo.Case) -> float:
    """What the operations of ``explain`` write, over what those of a forward pass write."""
    with Writes() as plain:
        case.forward()
    with Writes() as explained:
        case.explain()
    return explained.written / plain.written


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    fitting = [name for name in INPUTS if DEVICE == "cuda" or "larger" not in name]
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=fitting)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the rows' names")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    print(machine())
    for name in options.inputs:
        (network, size, count, layer), case = INPUTS[name], case_for(name)
        print(f"\n{name}: {network}, {count} images of {size[0]}×{size[1]}")
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
            calls = {
                title: call
                for title, call in (ours(case, layer, folder) | peers(case, layer)).items()
                if "forward" in title or any(part in title for part in options.only)
            }
            times = medians({title: run for title, (run, _) in calls.items()}, options.rounds)
        lone = times["lone forward passes"] / count
        print("| call | images | seconds | lone forward passes an image |\n|" + " --- |" * 4)
        for title, (_, images) in calls.items():
            print(
                f"| {title} | {images} | {times[title]:.3f} | {times[title] / images / lone:.1f} |"
            )
        print(f"explain writes the bytes of {bytes_in_passes(case):.1f} forward passes", flush=True)


if __name__ == "__main__":
    main()
