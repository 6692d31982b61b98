"""The demo and the examples, as a user runs them but smaller."""

import json
import shutil
from functools import partial

import pytest
import segmentation_models_pytorch as smp
import torch
from PIL import Image

import conceptwatch as cw
from benchmarks import localisation, zoo
from conceptwatch.demo.__main__ import main as demo
from conceptwatch.demo.scenes import scenes
from examples import camvid, coco, crown_detectors, train_detector, tree_crowns
from tests.callbacks.training import events


def test_the_demo_finds_the_planted_bias_and_removes_it(tmp_path, capsys, monkeypatch):
    # On smaller scenes, the CPU's rounding decides whether the model learns the bias at all.
    monkeypatch.setattr("conceptwatch.demo.__main__.scenes", partial(scenes, size=48))
    demo(["--logdir", str(tmp_path), "--epochs", "5"])
    printed = capsys.readouterr().out
    rows = {line.split()[0]: line.split()[1:] for line in printed.splitlines() if line.strip()}
    assert rows["plain"][0] == "alert" and "tensorboard --logdir" in printed
    assert float(rows["debiased"][-1]) > float(rows["plain"][-1]) + 0.1
    assert "bias/boat" in events(tmp_path / "plain" / "version_0").Tags()["images"]


def test_camvid(data, tmp_path, monkeypatch):
    shutil.copy(data / "camvid" / "classes.txt", tmp_path)
    for part in ("train/images", "train/labels", "val/images", "val/labels"):
        (tmp_path / part).mkdir(parents=True)
        for file in sorted((data / "camvid" / part).iterdir())[:2]:
            Image.open(file).resize((64, 64), Image.Resampling.NEAREST).save(
                tmp_path / part / file.name
            )
    build = smp.Unet
    monkeypatch.setattr(
        smp,
        "Unet",
        lambda name, encoder_weights, classes: build(name, encoder_weights=None, classes=classes),
    )
    camvid.main(["--data", str(tmp_path), "--epochs", "2"])
    assert any(
        tag.startswith("concepts/") for tag in events("runs/camvid/version_0").Tags()["images"]
    )


def test_a_coco_folder(data, tmp_path):
    labels = json.loads((data / "coco" / "val" / "annotations.json").read_bytes())
    for annotation in labels["annotations"]:
        annotation["iscrowd"] = str(annotation.get("iscrowd", 0))
    (tmp_path / "annotations.json").write_text(
        json.dumps(labels | {"images": labels["images"][:2]})
    )
    for folder in ("images", "instances"):
        (tmp_path / folder).symlink_to(data / "coco" / "val" / folder)
    model = zoo.build("DETR", (64, 64)).model
    model.config.id2label = dict(enumerate(["person", "chair", "tv", "vase", "bear"]))
    model.save_pretrained("detr")
    coco.main(["--data", str(tmp_path), "--model", "detr", "--size", "64"])
    [report] = tmp_path.glob("runs/coco/version_0/conceptwatch/*.json")
    assert {"person", "chair"} <= {
        each["name"] for each in json.loads(report.read_text())["classes"]
    }


def test_training_a_detector_on_a_coco_folder(data, tmp_path, monkeypatch):
    for part in ("train", "val"):
        labels = json.loads((data / "vhr10" / part / "annotations.json").read_bytes())
        (tmp_path / part).mkdir()
        (tmp_path / part / "images").symlink_to(data / "vhr10" / part / "images")
        few = labels | {"images": labels["images"][:4]}
        (tmp_path / part / "annotations.json").write_text(json.dumps(few))
    build = train_detector.timm.create_model
    monkeypatch.setattr(train_detector.timm, "create_model", lambda name, **_: build(name))
    train_detector.main(["--data", str(tmp_path), "--size", "64", "--epochs", "3"])
    [checkpoint] = tmp_path.glob("runs/detector/version_0/checkpoints/*.ckpt")
    assert train_detector.Detector.load_from_checkpoint(checkpoint).hparams.classes == 10
    report = max(tmp_path.glob("runs/detector/version_0/conceptwatch/*.json"))
    assert [each["name"] for each in json.loads(report.read_text())["classes"]] == ["airplane"]


@pytest.mark.parametrize("name", crown_detectors.DETECTORS)
def test_deepforests_own_trainer(name, tmp_path, monkeypatch, capsys):
    shutil.copy(tree_crowns.get_data("OSBS_029.tif"), tmp_path)
    for split in ("train", "val"):
        shutil.copy(tree_crowns.get_data("OSBS_029.csv"), tmp_path / f"{split}.csv")
    monkeypatch.setattr(
        tree_crowns, "build", partial(crown_detectors.build, size=64, pretrained=False)
    )
    tree_crowns.main(
        ["--data", str(tmp_path), "--detector", name, "--width", "32", "--epochs", "2"]
    )
    printed, written = capsys.readouterr().out, events("runs/tree_crowns/version_0")
    assert "watching the layers backbone\n" in printed
    # RetinaNet's scores start at 0.01.
    if name == "RetinaNet":
        assert "no CAMIoU for any class: the model finds none" in printed
    else:
        assert 0 < written.Scalars("camiou/eigen_cam/fg")[-1].value < 1


def test_context_bias_on_a_stock_deepforest_model(tmp_path):
    shutil.copy(tree_crowns.get_data("OSBS_029.tif"), tmp_path)
    shutil.copy(tree_crowns.get_data("OSBS_029.csv"), tmp_path / "val.csv")
    module = tree_crowns.forest(tmp_path, zoo.build("DeepForest", (96, 96)).model, 0)
    monitor = cw.ContextBiasMonitor(
        ["Tree"], model="model", task=cw.Detection(min_iou=0.1, min_score=0)
    )
    module.create_trainer(callbacks=[monitor], enable_progress_bar=False)
    module.trainer.validate(module, verbose=False)
    assert [found.name for found in monitor.classes] == ["Tree"]


def test_each_of_two_far_objects_gets_its_own_explanation():
    detector, task = localisation.trained_detector(steps=150), cw.Detection(min_score=0.3)
    shares = torch.tensor(
        localisation.own_shares(cw.explain(detector, *localisation.twins(15, 1), task=task))
    )
    assert len(shares) >= 10 and (shares > 0.5).float().mean() >= 0.9
