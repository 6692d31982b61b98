"""During training the monitors spend a share of its work, and classes take turns."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader

import conceptwatch as cw
from conceptwatch.callbacks import allowance
from conceptwatch.callbacks.allowance import Allowance, count_pixels
from tests.bias.worlds import Watched

from . import crowd
from .training import Module, loader, logged, trainer_with

LABELS = range(1, crowd.CLASSES)


def labels_under(prefix, scalars):
    return {int(name.removeprefix(prefix)) for name in scalars if name.startswith(prefix)}


@pytest.mark.parametrize(("classes", "each"), [(12, 24), (12, 240), (80, 24)])
def test_the_passes_stay_within_the_budget_whatever_the_data_set(classes, each):
    passes = crowd.fit(crowd.monitor(), epochs=4, classes=classes, each=each).passes
    assert min(passes) > 0 and sum(passes) <= 4 * crowd.PASSES


def test_every_class_gets_its_turn_and_only_then_a_value():
    calls, seen = [], []
    monitor = crowd.monitor(on_alert=calls.append)
    watcher = LambdaCallback(on_train_epoch_end=lambda *_: seen.append(monitor.verdicts))
    history = crowd.fit(monitor, watcher, epochs=10)
    tested = [labels_under("bias/reliance/", each) for each in history.scalars]
    explained = [labels_under("context/concepts/", each) for each in history.scalars]
    for turns in (tested, explained):
        assert set().union(*turns) == set(LABELS) and max(map(len, turns)) < len(LABELS)
    for step, (verdicts, fresh) in enumerate(zip(seen, tested, strict=True), start=1):
        for verdict in verdicts:
            earlier = [n for n, own in enumerate(tested[:step], 1) if verdict.label in own]
            if not earlier:
                assert verdict.status == "undecided" and math.isnan(verdict.reliance)
                continue
            assert verdict.tested_at == (None if verdict.label in fresh else earlier[-1])
            assert verdict.reliance == pytest.approx(0.7 * (verdict.label == 1), abs=0.01)
    assert [each["bias/alerts"] for each in history.scalars] == [1] * 10
    assert [(call.label, call.status) for call in calls] == [(1, "alert")]
    assert "as of step 1." in str(seen[1][0])


def test_an_alert_clears_at_its_next_turn(capsys):
    history = crowd.fit(crowd.monitor(concepts=False), epochs=8, reliances=[0.7] + [0] * 7)
    turns = [n for n, each in enumerate(history.scalars) if "bias/reliance/1" in each]
    counts = [each["bias/alerts"] for each in history.scalars]
    assert counts == [1] * turns[1] + [0] * (8 - turns[1])
    assert capsys.readouterr().out.count("alert cleared") == 1


def test_a_likely_alert_is_followed_past_an_empty_purse():
    monitor = crowd.monitor(concepts=False, budget=crowd.share(10))
    crowd.fit(monitor, epochs=1, reliances=[0.3])
    [alert] = monitor.alerts
    assert alert.swaps > 20


@pytest.mark.parametrize(
    ("key", "always"),
    [("bias/reliance/7", {7}), ("context/concepts/7", {7}), ("bias/max_reliance", set(LABELS))],
)
def test_what_a_callback_monitors_is_always_measured(key, always):
    history = crowd.fit(crowd.monitor(), EarlyStopping(key, patience=9), epochs=3)
    prefix = "context/concepts/" if key.startswith("context") else "bias/reliance/"
    turns = [labels_under(prefix, each) for each in history.scalars]
    assert all(math.isfinite(each[key]) for each in history.scalars)
    assert set.intersection(*turns) == always and all(len(own) > 1 for own in turns)


@pytest.mark.parametrize("options", [{"budget": None}, {"max_swaps": 20, "objects_per_class": 2}])
def test_counts_that_are_given_are_kept(options):
    [scalars] = crowd.fit(crowd.monitor(**options), epochs=1, each=10).scalars
    for prefix in ("bias/reliance/", "context/concepts/"):
        assert labels_under(prefix, scalars) == set(LABELS)


def test_validate_has_no_budget_and_takes_nothing_from_training():
    monitor = crowd.monitor(concepts=False)
    crowd.fit(monitor, epochs=1)
    report = json.loads(Path(monitor.report_path).read_text(), parse_constant=pytest.fail)
    assert report["classes"][-1].items() >= {"status": "undecided", "reliance": None}.items()
    data = DataLoader(crowd.scenes(crowd.CLASSES, 24), 32)
    trainer_with(monitor).validate(Watched(crowd.Crowd(crowd.CLASSES)), data, verbose=False)
    assert all(each.has_figures and each.tested_at is None for each in monitor.verdicts)


@pytest.mark.parametrize(("every", "done"), [(1, 2), (3, 0)])
def test_a_resumed_run_continues_the_same_turns(tmp_path, monkeypatch, every, done):
    monkeypatch.setattr(allowance, "_FEWEST_PIXELS", 1)
    options = {"budget": 3 / every, "every_n_epochs": every}
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    whole = crowd.fit(crowd.monitor(**options), saver, epochs=6, enable_checkpointing=True)
    path, calls = tmp_path / "epoch=1.ckpt", []
    with pytest.warns(UserWarning, match="ModelCheckpoint"):
        resumed = crowd.fit(
            crowd.monitor(on_alert=calls.append, **options), epochs=6, ckpt_path=path
        )
    assert resumed.scalars == whole.scalars[2:] and len(calls) == (done == 0)
    assert b"conceptwatch." not in path.read_bytes() and path.stat().st_size < 20_000


def test_the_end_of_a_run_names_the_classes_that_had_no_turn(capsys):
    crowd.fit(crowd.monitor(concepts=False), epochs=2)
    printed = capsys.readouterr().out
    assert re.search(r"not tested on the final weights, and .*11 never", printed)
    assert printed.count("classes take turns") == 1


def test_a_scheduler_may_follow_a_class_that_would_wait():
    class Scheduled(Watched):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return [optimizer], [{"scheduler": plateau, "monitor": "bias/reliance/9"}]

    data = DataLoader(crowd.scenes(crowd.CLASSES, 24), 32)
    trainer = trainer_with(crowd.monitor(concepts=False), limit_train_batches=1)
    trainer.fit(Scheduled(crowd.Crowd(crowd.CLASSES), [0, 0]), data, data)
    assert trainer.lr_scheduler_configs[0].scheduler.best == pytest.approx(0, abs=0.01)


def test_a_checkpoint_of_format_1_keeps_its_alert(tmp_path):
    saver, calls = ModelCheckpoint(tmp_path), []
    crowd.fit(saver, epochs=1, enable_checkpointing=True)
    saved = torch.load(saver.best_model_path, weights_only=True)
    saved["callbacks"] = {"ContextBiasMonitor": {"format_version": 1, "open_alerts": [1, 11]}}
    torch.save(saved, saver.best_model_path)
    monitor = crowd.monitor(on_alert=calls.append)
    crowd.fit(monitor, epochs=2, ckpt_path=saver.best_model_path)
    assert [alert.label for alert in monitor.alerts] == [1]
    assert [(call.label, call.status) for call in calls] == [(11, "clean")]


def test_the_other_monitors_take_smaller_samples():
    def counts(**options):
        monitors = cw.FaithfulnessMonitor(steps=2, **options), cw.CAMMonitor(channels=2, **options)
        trainer = trainer_with(*monitors, max_epochs=1)
        trainer.fit(Module(), loader(16), loader(16))
        costs = logged(trainer, "cost/")
        return costs["cost/faithfulness/objects"], costs["cost/cam/masked_images"]

    (objects, masked), usual = counts(budget=1e-6), counts()
    assert 0 < objects <= 4 < usual[0] and (masked, usual[1]) == (2, 8)


@pytest.mark.parametrize("kind", [cw.FaithfulnessMonitor, cw.CAMMonitor])
def test_a_least_sample_that_costs_too_much_is_taken_less_often(kind, capsys):
    taken = []
    note = LambdaCallback(on_train_epoch_end=lambda t, _: taken.append(bool(logged(t, "cost/"))))
    trainer_with(kind(budget=1e-5), note, max_epochs=4).fit(Module(), loader(), loader())
    assert taken == [True, False, False, True] and "skips a validation" in capsys.readouterr().out


def test_the_allowance_follows_the_training_and_repays_what_was_overspent():
    account, image, epoch = Allowance(0.25), 512 * 512, 1000 * 512 * 512
    first = account.open(epoch, image, False)
    assert first.steady == 750 and first.limit == pytest.approx(0.85 * 750)
    first.spent = 1400
    account.close(first)
    second = account.open(1.1 * epoch, image, False)
    assert second.steady == 750 and second.limit == pytest.approx(2.1 * 750 - 1400)
    assert account.open(epoch, image, True).limit == pytest.approx(3.1 * 750 - 1400)


@dataclass(slots=True)
class Batch:
    masks: torch.Tensor
    images: torch.Tensor


@pytest.mark.filterwarnings("ignore:.*nested tensors.*")
def test_a_training_batchs_pixels_in_any_form():
    images, masks = torch.zeros(4, 3, 8, 10), torch.zeros(4, 8, 10)
    boxed = [{"boxes": torch.zeros(2, 4), "masks": masks[:2]}] * 4
    forms = [
        (images, masks),
        [images[:, :1], masks[:, None]],
        {"name": ["a"] * 4, "labels": masks, "pixel_values": images},
        (list(images), boxed),
        Batch(masks, images),
        SimpleNamespace(masks=masks, images=images),
        images,
        list(zip(images, masks, strict=True)),
        [{"image": image, "target": boxed[0]} for image in images],
        (["a"] * 4, list(images), boxed),
        (images.movedim(1, -1), masks),
        torch.nested.nested_tensor(list(images)),
    ]
    assert [count_pixels(form) for form in forms] == [320] * len(forms)
    assert count_pixels(None) == 0


@pytest.mark.parametrize("budget", [0, -1, "25%", math.nan])
def test_a_budget_is_a_share(budget):
    with pytest.raises(cw.SetupError, match="share of the training"):
        cw.CAMMonitor(budget=budget)
