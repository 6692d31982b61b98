import re
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import conceptwatch as cw
from conceptwatch.callbacks.loggers import file_safe
from tests.networks import stripes

from .training import Module, events, loader, trainer_with

NAMES = ["a/b", "a|b", ".."]


def validate(logger, names=NAMES):
    monitor = cw.ContextBiasMonitor(names, layers="net.deep")
    trainer_with(monitor, logger=logger).fit(Module(), loader(7), loader(7))
    return monitor


@pytest.mark.filterwarnings("error:.*could not write")
def test_pictures_reach_weights_and_biases(tmp_path, monkeypatch):
    for name, value in (
        ("ERROR_REPORTING", "false"),
        ("CACHE_DIR", tmp_path),
        ("CONFIG_DIR", tmp_path),
    ):
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    logger = WandbLogger(save_dir=tmp_path, offline=True)
    monitor = validate(logger)
    folder = Path(logger.experiment.dir)
    assert logger.experiment.id in Path(monitor.report_path).parts
    assert len([*folder.glob("conceptwatch/bias-fit-*.json")]) == 2
    logger.experiment.finish()
    assert len({file.name.rsplit("_", 2)[0] for file in folder.rglob("*.jpg")}) == 3


@pytest.mark.filterwarnings("error:.*could not write", "error:MLFlow only allows")
@pytest.mark.parametrize(
    "names",
    [NAMES, ["背景", "船", "車"], ["木" * 90, "木" * 91, "\ud800"], ["t-shirt", "a b", "c-1"]],
)
def test_names_stay_distinct_under_mlflow_and_all_goes_to_the_run(names, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    logger = MLFlowLogger(save_dir=str(tmp_path))
    monitor = validate(logger, names)
    assert len([*tmp_path.rglob("*.png")]) == 2 * 3
    metrics = logger.experiment.get_run(logger.run_id).data.metrics
    scores = {k.rsplit("/", 1)[1]: v for k, v in metrics.items() if k.startswith("context/")}
    expected = sorted(found.layers[0].context for found in monitor.classes)
    assert sorted(scores.values()) == pytest.approx(expected) and len(expected) == 3
    assert "t-shirt" not in names or set(scores) == set(names)
    assert logger.run_id in Path(monitor.report_path).parts
    artifacts = logger.experiment.list_artifacts(logger.run_id, "conceptwatch")
    assert {Path(each.path).suffix for each in artifacts} == {".json", ".csv", ".html"}


def test_a_logger_that_refuses_our_scalars_costs_nothing_else(tmp_path):
    class Strict(CSVLogger):
        def log_metrics(self, metrics, step):
            if any("/" in name for name in metrics):
                raise ValueError("no slashes")

    board = TensorBoardLogger(tmp_path)
    with pytest.warns(RuntimeWarning, match="could not write its scalars to the Strict"):
        validate([Strict(tmp_path), board])
    assert len(events(board.log_dir).Scalars("bias/alerts")) == 2


def test_our_steps_are_lightnings_and_a_test_has_curves_of_its_own(tmp_path):
    class Logs(Module):
        def validation_step(self, batch):
            self.log("loss", 1.0, batch_size=1)

    module, board = Logs(), TensorBoardLogger(tmp_path)
    trainer = trainer_with(cw.CAMMonitor(channels=1), logger=board, accumulate_grad_batches=2)
    trainer.fit(module, loader(20), loader())
    [results] = trainer.test(module, loader(4), verbose=False)
    written, tag = events(board.log_dir), "camiou/eigen_cam/fg"
    steps = [event.step for event in written.Scalars("loss")]
    for ours in (
        written.Scalars(tag),
        written.Images("cams"),
        written.Tensors("camiou/text_summary"),
    ):
        assert [event.step for event in ours] == steps == [2, 5]
    [tested] = written.Scalars(f"test/{tag}")
    assert tested.value == pytest.approx(results[tag]) and len(written.Images("test/cams")) == 1


def test_tracker_keys_stay_distinct():
    tags = ["a|b", "a-7c-b", "a b", "a_b", "木", "林", "..", "."]
    keys = {file_safe(f"concepts/{name}") for name in tags}
    assert len({file_safe(name, r" \-") for name in tags}) == len(tags)
    assert len(keys) == len(tags) and all(
        re.fullmatch(r"concepts/[\w-][\w.-]*", key, re.A) for key in keys
    )


def test_with_80_classes_few_are_drawn_at_a_time_and_all_at_the_end(tmp_path):
    _, masks = stripes(2, (4, 80), classes=80)
    net = nn.Sequential(nn.Conv2d(80, 80, 1, bias=False), nn.Conv2d(80, 80, 1, bias=False))
    for layer in net:
        layer.weight.data = 9 * torch.eye(80)[..., None, None]
    data = DataLoader(
        TensorDataset(nn.functional.one_hot(masks).permute(0, 3, 1, 2).float(), masks)
    )
    board = TensorBoardLogger(tmp_path)
    monitor = cw.ContextBiasMonitor(layers="net.0", top_concepts=1)
    trainer_with(monitor, logger=board, max_epochs=3).fit(Module(net), data, data)
    written, drawn = events(board.log_dir), {1: set(), 3: set(), 5: set()}
    for name in written.Tags()["images"]:
        for event in written.Images(name):
            drawn[event.step].add(name)
    assert [len(names) for names in drawn.values()] == [4, 4, 80] and drawn[1].isdisjoint(drawn[3])
    [config] = written.Tensors("custom_scalars__config__")
    charts = Layout.FromString(config.tensor_proto.string_val[0]).category[0].chart
    assert (
        sum(bool(re.match(charts[3].multiline.tag[0], name)) for name in written.Tags()["scalars"])
        == 80
    )
