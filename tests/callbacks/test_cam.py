import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader, TensorDataset

import conceptwatch as cw
from tests.networks import Lambda, conv, spots

from .test_context_bias import Detector, boxes_loader
from .training import Module, dataset, events, loader, logged, trainer_with


def test_a_detectors_figures_are_those_of_the_functions(tmp_path):
    (images, targets), module, board = spots(), Detector(), TensorBoardLogger(tmp_path)
    images = torch.cat([images, 0.2 * images])
    targets = [*targets, {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0)}]
    trainer = trainer_with(cw.CAMMonitor(layers="cells"), logger=board)
    trainer.validate(module, boxes_loader(images, targets), verbose=False)
    expected = {}
    for method in ("crown_cam", "score_cam", "eigen_cam", "grad_cam"):
        cams = getattr(cw.cam, method)(module.detector, images, "cells")
        expected |= {
            f"camiou/{method}/{k}": float(v)
            for k, v in cw.functional.cam_iou(cams, targets).items()
        }
    assert logged(trainer, "camiou/") == pytest.approx(expected)
    assert expected["camiou/crown_cam/fg"] > 0.2 and events(board.log_dir).Tags()["images"] == [
        "cams"
    ]


@pytest.mark.parametrize("include_background", [False, True])
def test_a_segmentation_model_gets_a_map_for_each_class_from_one_set_of_passes(include_background):
    options = {"images": 8, "channels": 5, "include_background": include_background}
    module, monitor = Module(), cw.CAMMonitor(layers="net.up.1", **options)
    trainer = trainer_with(monitor)
    trainer.validate(module, loader(), verbose=False)
    (images, masks), metric = dataset().tensors, cw.CAMIoU()
    for label in range(0 if include_background else 1, 3):
        metric.update(
            cw.cam.score_cam(module, images, "net.up.1", label=label, channels=5), masks == label
        )
    assert monitor.figures["score_cam"] == pytest.approx(
        {k: float(v) for k, v in metric.compute().items()}
    )
    assert "crown_cam" not in monitor.figures
    assert logged(trainer, "cost/")["cost/cam/masked_images"] == 8 * 5


def test_crown_cam_on_a_segmentation_model_fails_before_training():
    trainer = trainer_with(cw.CAMMonitor(methods="crown_cam"))
    with pytest.raises(cw.SetupError, match="needs a detector"):
        trainer.fit(Module(), loader(), loader())
    assert trainer.global_step == 0


def test_each_class_has_a_figure_unless_the_model_never_finds_it():
    module, monitor = Module(), cw.CAMMonitor(methods="eigen_cam")
    module.net.head.bias = torch.nn.Parameter(torch.tensor([0.0, 9, -99]))
    trainer = trainer_with(monitor)
    trainer.validate(module, loader(), verbose=False)
    tags = [f"camiou/eigen_cam/{name}" for name in ("fg", "bg", "1/fg", "1/bg")]
    assert logged(trainer, "camiou/").keys() == set(tags)


def test_a_capped_crown_cam_has_another_tag():
    trainer = trainer_with(cw.CAMMonitor(layers="cells", methods="crown_cam", channels=1))
    trainer.validate(Detector(), boxes_loader(*spots()), verbose=False)
    assert {tag.split("/")[1] for tag in logged(trainer, "camiou/")} == {"crown_cam_capped"}


def test_a_crowd_counts_as_in_the_metric_and_as_neither_side():
    (images, [target]), module = spots(), Detector()
    targets = [target | {"iscrowd": torch.tensor([0, 1, 0])}]
    monitor, metric = cw.CAMMonitor(layers="cells", methods="eigen_cam"), cw.CAMIoU()
    trainer_with(monitor).validate(module, boxes_loader(images, targets), verbose=False)
    cams = cw.cam.eigen_cam(module.detector, images, "cells")
    figures = {side: float(value) for side, value in metric(cams, targets).items()}
    assert monitor.figures["eigen_cam"] == pytest.approx(figures)
    cams[:, 24:, 40:] = 1 - cams[:, 24:, 40:]
    assert cw.functional.cam_iou(cams, targets) == pytest.approx(figures)


def test_nan_weights_cost_the_figures_and_not_the_run(capsys):
    module, trainer = Module(), trainer_with(cw.CAMMonitor())
    module.net.first[0].weight.data.fill_(torch.nan)
    trainer.validate(module, loader(), verbose=False)
    assert not logged(trainer, "camiou/") and "NaN" in capsys.readouterr().out


def test_a_crown_cam_that_is_blank_for_want_of_masked_detections_says_so(capsys):
    (images, targets), module = spots(), Detector()
    images = images.clamp(min=0.01)
    # Every mask has a black pixel, and this detector then sees nothing.
    module.detector.register_forward_pre_hook(
        lambda _, args: ([image * (image.min() > 0) for image in args[0]],)
    )
    with pytest.warns(RuntimeWarning, match=r"blank for image 0: no masked image kept a detection"):
        assert not cw.cam.crown_cam(module.detector, images, "cells").any()
    trainer = trainer_with(cw.CAMMonitor(layers="cells"))
    trainer.validate(module, boxes_loader(images, targets), verbose=False)
    assert "crown_cam is blank in 1 of its maps: no masked image kept" in capsys.readouterr().out


def test_the_mapped_images_show_as_many_classes_as_they_can():
    images, masks = torch.rand(24, 3, 16, 16), torch.zeros(24, 16, 16, dtype=torch.long)
    masks[:, :8], masks[0, :8] = 1, 2
    module, monitor = Module(), cw.CAMMonitor(methods="eigen_cam", images=2)
    module.net = Lambda(
        lambda x, a: a(x) + 99 * torch.eye(3).repeat(1, 6)[:, None, :16], conv(3, 3)
    )
    trainer_with(monitor).validate(module, DataLoader(TensorDataset(images, masks), 8))
    assert list(monitor.class_figures) == [1, 2]
