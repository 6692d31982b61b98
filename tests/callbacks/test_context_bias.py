import csv
import io
from pathlib import Path

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, RichProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from PIL import Image
from torch.utils.data import DataLoader

import conceptwatch as cw
from tests.networks import BrightSpots, spots

from .training import NAMES, Module, Steps, dataset, events, loader, logged, trainer_with

LAYER = "net.deep.0"


def test_the_figures_are_the_means_of_what_explain_gives():
    module, monitor = Module(), cw.ContextBiasMonitor(NAMES, layers=LAYER)
    trainer = trainer_with(monitor)
    trainer.fit(module, loader(), loader())
    images, masks = dataset().tensors
    result = cw.explain(module, images, masks, LAYER)
    metric = cw.ContextScore(num_classes=3, per_class=True)
    metric.update(result)
    ranking = cw.explain(module, images, masks, LAYER, "epsilon", signed_concepts=0).relevance[
        LAYER
    ]
    assert len(monitor.classes) >= 2
    for found in monitor.classes:
        assert found.layers[0].context == pytest.approx(float(metric.compute()[found.label]))
        own = [i for i, each in enumerate(result.objects) if each.label == found.label]
        heatmaps = torch.stack([result.heatmap(i, LAYER) for i in own])
        relevance, context = result.relevance[LAYER][own], result.context[LAYER][own]
        shares = relevance / relevance.sum(1, keepdim=True)
        score = logged(trainer)[f"context/{LAYER}/{NAMES[found.label]}"]
        assert score == pytest.approx((shares * context).nansum(1).mean().item(), abs=1e-5)
        outside = (heatmaps * (masks[0] != found.label)).sum((1, 2)) / heatmaps.sum((1, 2))
        assert score == pytest.approx(outside.mean().item(), abs=0.02)
        top, shares = found.layers[0].concepts[0], cw.functional.relevance_share(ranking[own])
        assert found.objects == len(own) and top.index == shares.mean(0).argmax()
        assert top.relevance == pytest.approx(shares.mean(0).max().item(), abs=1e-5)
        assert top.context == pytest.approx(context[:, top.index].nanmean().item(), abs=1e-5)


def test_fit_then_validate_then_test_in_one_process_agree(capsys):
    module, trainer = Module(), trainer_with(cw.ContextBiasMonitor(objects_per_class=3))
    trainer.fit(module, loader(), loader())
    after_fit = logged(trainer)
    assert after_fit and logged(trainer, "cost/")["cost/context_bias/objects"] <= 9
    for run in (trainer.validate, trainer.test):
        [metrics] = run(module, loader(batch_size=3, shuffle=True), verbose=False)
        assert {name: metrics[name] for name in after_fit} == pytest.approx(after_fit)
    assert capsys.readouterr().out.count("watching the layers") == 1


def test_event_files_and_other_loggers(tmp_path):
    board, table = TensorBoardLogger(tmp_path, "board"), CSVLogger(tmp_path, "table")
    monitor = cw.ContextBiasMonitor(["a/b", "<img src=x>|", "木"], layers=LAYER)
    trainer = trainer_with(monitor, logger=[table, board], max_epochs=3)
    trainer.fit(Module(), loader(), loader(7))
    written = events(board.log_dir)
    tags = ["a%2Fb", "<img src=x>|", "木"]
    assert not any(verdict.has_figures for verdict in monitor.verdicts)
    assert sorted(written.Tags()["images"]) == sorted(f"concepts/{name}" for name in tags)
    assert (
        Image.open(io.BytesIO(written.Images("concepts/木")[-1].encoded_image_string)).width > 900
    )
    text = written.Tensors("concepts/<img src=x>|/text_summary")[-1].tensor_proto.string_val[0]
    top = monitor.classes[1].layers[0].concepts[0]
    assert b"<" not in text and f"| {top.index} |".encode() in text
    last_row = [
        *csv.DictReader(Path(table.log_dir, "metrics.csv").read_text("utf-8").splitlines())
    ][-1]
    for name in (f"context/{LAYER}/{name}" for name in tags):
        assert written.Scalars(name)[-1].value == pytest.approx(logged(trainer)[name])
        assert float(last_row[name]) == pytest.approx(logged(trainer)[name])


def test_a_checkpoint_can_follow_a_context_score(tmp_path):
    checkpoint = ModelCheckpoint(tmp_path, monitor=f"context/{LAYER}/left")
    monitor = cw.ContextBiasMonitor(NAMES, layers=LAYER)
    trainer_with(monitor, checkpoint, enable_checkpointing=True).fit(Module(), loader(), loader())
    assert 0 < checkpoint.best_model_score < 1
    assert torch.load(checkpoint.best_model_path, weights_only=True)["state_dict"]


@pytest.mark.parametrize("layers", ["deep.0", "net.deep.0"])
def test_a_named_submodule(layers):
    trainer = trainer_with(cw.ContextBiasMonitor(model="net", layers=layers))
    trainer.validate(Module(), loader(), verbose=False)
    assert {name.split("/")[1] for name in logged(trainer)} == {"deep.0"}


def test_the_standalone_lightning_package(tmp_path):
    class Standalone(Steps, pytorch_lightning.LightningModule):
        pass

    board = pytorch_lightning.loggers.TensorBoardLogger(tmp_path)
    trainer = trainer_with(cw.ContextBiasMonitor(), kind=pytorch_lightning.Trainer, logger=board)
    trainer.fit(Standalone(), loader(), loader())
    assert logged(trainer) and events(board.log_dir).Tags()["images"]


@pytest.mark.parametrize("bar", [RichProgressBar, TQDMProgressBar])
def test_beside_either_progress_bar(bar, capsys):
    trainer = trainer_with(cw.ContextBiasMonitor(), bar(), enable_progress_bar=True)
    trainer.fit(Module(), loader(), loader())
    assert logged(trainer) and "is watching the layers" in capsys.readouterr().out


class Detector(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.detector = BrightSpots()

    def validation_step(self, batch):
        pass


def boxes_loader(images, targets):
    return DataLoader([(list(images), targets)], batch_size=None, collate_fn=lambda batch: batch)


def test_a_detector_with_no_forward_of_its_own():
    trainer = trainer_with(cw.ContextBiasMonitor({1: "green", 2: "blue"}))
    trainer.validate(Detector(), boxes_loader(*spots()), verbose=False)
    assert logged(trainer) == pytest.approx(
        {"context/cells/green": 1 / 8, "context/cells/blue": 1 / 8}
    )


def test_what_is_not_found_is_absent_with_one_line_of_reason(capsys):
    (images, targets), monitor = spots(), cw.ContextBiasMonitor(["red", "green", "blue"])
    trainer = trainer_with(monitor)
    assert trainer.validate(Detector(), boxes_loader(images, targets))[0]["context/cells/blue"]
    assert "no figures for red: not among the validation labels" in capsys.readouterr().out
    for _ in range(2):
        trainer.validate(Detector(), boxes_loader(0 * images, targets), verbose=False)
    assert logged(trainer) == {} and monitor.classes == []
    reason = "no context scores for green, blue: the model finds none of the sampled objects"
    assert capsys.readouterr().out.splitlines().count(f"conceptwatch: {reason}") == 2
    nothing = [{"boxes": torch.zeros(0, 4), "labels": torch.zeros(0)}]
    trainer.validate(Detector(), boxes_loader(images, nothing), verbose=False)
    assert "have no labelled objects" in capsys.readouterr().out


def test_a_class_with_only_negative_weights_has_its_reason(capsys):
    def scores(rule):
        module = Module()
        module.net.head = torch.nn.Conv2d(8, 3, 1)
        module.net.head.weight.data[1] = -module.net.head.weight.data[1].abs()
        module.net.head.bias.data[1] = 100
        trainer = trainer_with(cw.ContextBiasMonitor(NAMES, layers=LAYER, rule=rule, swaps=False))
        trainer.validate(module, loader(), verbose=False)
        return logged(trainer)

    assert not scores("zplus")
    printed = capsys.readouterr().out
    assert "absent for middle" in printed and "layers that no positive relevance" in printed
    assert [*scores("gradient")] == [f"context/{LAYER}/middle"]


def test_sensitivity_is_that_of_perturb_backgrounds_and_is_logged_only_if_asked_for(monkeypatch):
    # The same perturbations for both, whatever their seeds.
    def faded(image, background, chance):
        return (image.lerp(0 * image, background * n / 8) for n in range(1, 9))

    monkeypatch.setattr("conceptwatch.bias.sensitivity.perturbations", faded)
    module, monitor = Module(), cw.ContextBiasMonitor(NAMES, layers=LAYER, sensitivity=True)
    plain, trainer = trainer_with(cw.ContextBiasMonitor(NAMES)), trainer_with(monitor)
    plain.fit(module, loader(), loader())
    trainer.validate(module, loader())
    assert not logged(plain, "sensitivity/") and len(monitor.classes) >= 2
    result = cw.perturb_backgrounds(module, *dataset().tensors, LAYER)
    for found in monitor.classes:
        own = [i for i, each in enumerate(result.objects) if each.label == found.label]
        tables, top = (result.relevance[LAYER][own], result.perturbed[LAYER][own]), found.layers[0]
        each = cw.functional.background_sensitivity(*tables, per_concept=True)
        expected = float((cw.functional.relevance_share(tables[0]).mean(0) * each).nansum())
        value = logged(trainer, "sensitivity/")[f"sensitivity/{LAYER}/{found.name}"]
        assert 0 < expected == pytest.approx(value, abs=1e-4) == top.sensitivity
        assert top.concepts[0].sensitivity == pytest.approx(
            each.tolist()[top.concepts[0].index], abs=1e-4
        )


def test_sensitivity_does_not_depend_on_the_batches_and_needs_concepts():
    module = Module()
    first, second = (
        cw.audit(module, loader(**how), layers=LAYER, sensitivity=True).classes[0].layers[0]
        for how in ({}, {"batch_size": 3, "shuffle": True})
    )
    assert 0 < first.sensitivity == pytest.approx(second.sensitivity, abs=1e-5)
    with pytest.raises(cw.SetupError, match="needs concepts=True"):
        cw.ContextBiasMonitor(sensitivity=True, concepts=False)
