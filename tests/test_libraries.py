"""Today's libraries, with their own modules and batches, and no argument to any callback."""

import math

import pytest
import torch

import conceptwatch as cw
from benchmarks import libraries
from benchmarks.setups import SETUPS
from conceptwatch.demo.scenes import BOAT, CAR

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.mark.parametrize("name", ["YOLOv8", "DINOv2, linear head"])
def test_a_trained_model_has_its_alert_and_its_maps_on_the_object(name, tmp_path):
    bias, _, maps = libraries.watched(name, libraries.trained(name), tmp_path, 160)
    verdicts = {each.label: each for each in bias.verdicts}
    assert (verdicts[BOAT].status, verdicts[CAR].status) == ("alert", "clean")
    assert verdicts[BOAT].restored > 0.5
    # An object has a twentieth of its image.
    assert libraries.on_object(bias) > 0.3 and maps.figures["grad_cam"]["fg"] > 0.3


@pytest.mark.parametrize(
    "name", ["YOLO26-seg", "Mask2Former", "RT-DETR", "RF-DETR", "TorchGeo instances", "MONAI UNet"]
)
def test_all_callbacks_run_and_its_own_loss_takes_a_treated_batch(name):
    setup, cure = SETUPS[name], cw.ContextDebiasing([BOAT])
    module, treated = setup.module(), []
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 1e-4)
    module.on_train_batch_end = lambda output, *_: treated.append(
        (len(cure._transform.latest), float(output["loss"]))
    )
    monitors = cw.ContextBiasMonitor(), cw.FaithfulnessMonitor(objects=2), cw.CAMMonitor(images=1)
    libraries.trainer_for(module)(
        callbacks=[*monitors, cure], max_epochs=1, logger=False, devices=1, **libraries.QUIET
    ).fit(module, setup.loader(48, seed=1), setup.loader(8, seed=2))
    assert treated[-1][0] > 0 and all(math.isfinite(loss) for _, loss in treated)
    assert {BOAT, CAR} <= {each.label for each in monitors[0].verdicts}
