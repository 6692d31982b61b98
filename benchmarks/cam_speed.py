"""Score-CAM against pytorch-grad-cam's, and what Crown-CAM costs beside the detector itself.

python -m benchmarks.cam_speed --data path/to/neon
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
from pytorch_grad_cam import ScoreCAM
from pytorch_grad_cam.utils.model_targets import FasterRCNNBoxScoreTarget

import conceptwatch as cw
from examples.crown_detectors import build

from .crown_models import SIDE, tiles, trained
from .timing import machine

BATCH_SIZE, LEVEL = 4, "backbone.fpn.layer_blocks.0"


def plain(detector, image):
    detector(list(image.expand(BATCH_SIZE, -1, -1, -1).clone()))


def ours(detector, image):
    return cw.cam.score_cam(detector, image, LEVEL)


def correlation(*maps):
    return torch.corrcoef(torch.cat(maps).flatten(1))[0, 1]


def theirs(detector, image):
    [found] = detector(image)
    target = FasterRCNNBoxScoreTarget(found["labels"].numpy(), found["boxes"].numpy())
    with ScoreCAM(detector, [detector.get_submodule(LEVEL)]) as cam:
        return torch.from_numpy(cam(image, [lambda output: target(output) / len(found["boxes"])]))


def crown(detector, image):
    """Returns the seconds spent inside the detector."""
    marks = []
    detector.register_forward_pre_hook(lambda *_: marks.append([time.perf_counter()]))
    detector.register_forward_hook(lambda *_: marks[-1].append(time.perf_counter()))
    cw.cam.crown_cam(detector, image, batch_size=BATCH_SIZE)
    return sum(mark[-1] - mark[0] for mark in marks)


def wide_crown(detector, image):
    """All 1,280 maps are ranked. Memory does not depend on how many then mask the image."""
    assert cw.cam.crown_cam(detector, image, channels=16, batch_size=BATCH_SIZE).any()


@torch.no_grad()
def measured(function, weights, image):
    """The result, the seconds and the process's peak memory in MB."""
    torch.manual_seed(0)
    detector = build("RetinaNet", 256 if weights is None else 64, SIDE).eval()
    if weights is None:
        torch.nn.init.constant_(detector.head.classification_head.cls_logits.bias, -2)
    else:
        detector.load_state_dict(weights)
    detector(image)
    started = time.perf_counter()
    result = function(detector, image)
    seconds = time.perf_counter() - started
    return result, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    data = parser.parse_args().data
    weights, image = trained("RetinaNet", data).state_dict(), tiles(data, "report")[0][-1:]

    def alone(function, weights):
        # A fresh process for each. One forked from this one would inherit its peak.
        with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
            return pool.submit(measured, function, weights, image).result()

    print(machine())
    (our_map, *our_cost), (their_map, *their_cost) = alone(ours, weights), alone(theirs, weights)
    print("Score-CAM, 64 maps: ours {:.1f} s and {:.0f} MB,".format(*our_cost), end=" ")
    print("pytorch-grad-cam's {:.1f} s and {:.0f} MB".format(*their_cost))
    print(f"  {their_cost[0] / our_cost[0]:.2f}× as fast")
    print(f"  correlation of the maps: {correlation(our_map, their_map):.2f}")
    inside, seconds, _ = alone(crown, weights)
    print(
        f"Crown-CAM, 160 of 320 maps: {seconds:.1f} s, {inside / seconds:.0%} inside the detector"
    )
    own, with_maps = alone(plain, None)[2], alone(wide_crown, None)[2]
    print(f"Peak with 1,280 maps: {with_maps:.0f} MB, {with_maps - own:+.0f} MB on the detector's")


if __name__ == "__main__":
    main()
