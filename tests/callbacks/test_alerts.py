import io
import json
import math
import re
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image

import conceptwatch as cw
from tests.bias.worlds import NAMES, Segmenter, Watched, batches, scenes
from tests.networks import Lambda

from .training import events, logged, trainer_with


def monitor_with(**options):
    return cw.ContextBiasMonitor(**{"class_names": NAMES, "concepts": False} | options)


def fit(reliances, *callbacks, ckpt_path=None, **options):
    trainer = trainer_with(*callbacks, max_epochs=len(reliances), limit_train_batches=1, **options)
    data = batches(scenes(40))
    trainer.fit(Watched(Segmenter(), reliances), data, data, ckpt_path=ckpt_path, weights_only=True)
    return trainer


def test_an_alert_arrives_once_when_it_starts_and_once_when_it_clears(tmp_path, capsys):
    calls, counts, board = [], [], TensorBoardLogger(tmp_path)
    monitor = monitor_with(on_alert=calls.append)
    counter = LambdaCallback(on_train_epoch_end=lambda *_: counts.append(len(monitor.alerts)))
    # 0.105 alone would raise no alert, and NaN makes the class not testable.
    fit([0, 0.7, 0.105, math.nan, 0.6, 0, 0], monitor, counter, logger=board)
    assert counts == [0, 1, 1, 0, 1, 0, 0]
    assert [(call.name, call.status) for call in calls] == [("boat", "alert"), ("boat", "clean")]
    printed = capsys.readouterr().out
    assert printed.count("ALERT: boat loses 70% of its score out of context (") == 1
    assert printed.count("ALERT") == printed.count("alert cleared: boat") == 1
    written = events(board.log_dir)
    assert [event.value for event in written.Scalars("bias/alerts")] == counts
    assert [event.step for event in written.Tensors("bias/alerts/text_summary")] == [1, 5]
    pictures = written.Images("bias/boat")
    assert (
        len(pictures) == 3 and Image.open(io.BytesIO(pictures[0].encoded_image_string)).height > 700
    )


def test_each_validation_has_a_report_of_its_own(tmp_path):
    monitor = monitor_with(class_names=["", "<b>|木\n", "car", "dog"])
    trainer = trainer_with(monitor, logger=TensorBoardLogger(tmp_path))
    paths = []
    for reliance in (0.7, 0):
        trainer.validate(Watched(Segmenter(reliance)), batches(scenes(40)), verbose=False)
        paths.append(Path(monitor.report_path))
    files = [path.with_suffix(kind) for path in paths for kind in (".json", ".csv", ".html")]
    assert sorted(Path(trainer.log_dir, "conceptwatch").iterdir()) == sorted(files)
    report = json.loads(paths[0].read_text(), parse_constant=pytest.fail)
    assert (report["format_version"], report["stage"], report["threshold"]) == (4, "validate", 0.1)
    boat = report["classes"][1]
    assert (boat["name"], boat["status"], boat["objects"]) == ("<b>|木\n", "alert", 20)
    assert boat["lower"] < boat["reliance"] == pytest.approx(0.7, abs=0.01)


@pytest.mark.parametrize("key", ["bias/max_reliance", "bias/reliance/boat"])
def test_checkpoints_and_early_stopping_follow_the_reliance_past_an_untestable_epoch(tmp_path, key):
    checkpoint, stopper = ModelCheckpoint(tmp_path, monitor=key), EarlyStopping(key, patience=2)
    trainer = fit(
        [math.nan, 0.6, 0.3, 0.5, 0.5, 0],
        monitor_with(),
        checkpoint,
        stopper,
        enable_checkpointing=True,
    )
    assert (
        checkpoint.best_model_score == pytest.approx(0.3, abs=0.01) and trainer.current_epoch == 5
    )


def test_a_resumed_run_does_not_announce_its_alert_again(tmp_path):
    checkpoint, calls = ModelCheckpoint(tmp_path), []
    fit([0.7], monitor_with(), checkpoint, enable_checkpointing=True)
    saved = torch.load(checkpoint.best_model_path, weights_only=True)["callbacks"]
    assert (
        saved["ContextBiasMonitor"].items()
        >= {"format_version": 4, "open_alerts": [(0, 1)]}.items()
    )
    with pytest.warns(UserWarning, match="ModelCheckpoint"):
        fit(
            [0.7, 0.7, 0], monitor_with(on_alert=calls.append), ckpt_path=checkpoint.best_model_path
        )
    assert [call.status for call in calls] == ["clean"]


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_a_release_check_fails_on_an_alert_and_when_nothing_was_tested(stage):
    monitor = monitor_with(fail_on_alert=True)

    def check(reliance):
        getattr(trainer_with(monitor), stage)(Watched(Segmenter(reliance)), batches(scenes(40)))

    check(0)
    with pytest.raises(cw.BiasCheckError, match="boat loses 70%"):
        check(0.7)
    assert Path(monitor.report_path).exists()
    with pytest.raises(cw.BiasCheckError, match="Too few classes could be tested"):
        check(math.nan)
    assert logged(fit([0.7], monitor), "bias/")["bias/alerts"] == 1


def test_a_full_disk_and_a_failing_function_cost_nothing_else(tmp_path):
    def on_alert(verdict):
        calls.append(verdict)
        raise ConnectionError("no chat server")

    calls = []
    (tmp_path / "conceptwatch").touch()
    with pytest.warns(RuntimeWarning) as caught:
        trainer = fit([0.7, 0.7], monitor_with(on_alert=on_alert), default_root_dir=tmp_path)
    messages = " ".join(str(warning.message) for warning in caught)
    assert "could not write its report" in messages and "no chat server" in messages
    assert len(calls) == 1 and logged(trainer, "bias/")["bias/alerts"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 10}, "shares of the score"),
        ({"max_swaps": 5}, "at least 20"),
        ({"swaps": False, "fail_on_alert": True}, "turns the alerts off"),
    ],
)
def test_wrong_arguments(options, message):
    with pytest.raises(cw.SetupError, match=message):
        cw.ContextBiasMonitor(**options)


def test_the_background_alone_does_not_pass_a_release_check():
    mixed_up = Lambda(lambda x, net: net(x)[:, [0, 2, 1, 3]], Segmenter(0))
    with pytest.raises(cw.BiasCheckError, match="finds only 0 of 20"):
        trainer_with(monitor_with(fail_on_alert=True)).validate(
            Watched(mixed_up), batches(scenes(40))
        )


def test_a_reused_monitor_starts_afresh():
    calls = []
    monitor = monitor_with(on_alert=calls.append)
    for reliance in (0.7, 0.105, 0.7):
        fit([reliance], monitor)
        assert bool(monitor.alerts) == (reliance == 0.7)
    assert [call.status for call in calls] == ["alert", "alert"]


def test_early_stopping_must_outlast_the_gaps():
    with pytest.raises(cw.SetupError, match="Raise patience"):
        fit([0], monitor_with(every_n_epochs=5), EarlyStopping("bias/max_reliance"))


def test_the_end_of_fit_and_a_later_validate_repeat_the_open_alerts(capsys):
    trainer = fit([0.7] * 3, monitor_with())
    assert capsys.readouterr().out.count("alert still open: boat loses 70%") == 1
    trainer.validate(Watched(Segmenter(0.7)), batches(scenes(40)), verbose=False)
    printed = capsys.readouterr().out
    assert "alert still open: boat" in printed and "1 alert, 2 clean" in printed


def test_validate_names_and_draws_what_is_not_known_to_be_clean(tmp_path, capsys):
    monitor, board = monitor_with(tolerance=0.21, max_swaps=20), TensorBoardLogger(tmp_path)
    data = batches(scenes(60, dogs=2))
    trainer_with(monitor, logger=board).validate(Watched(Segmenter(0.11)), data, verbose=False)
    printed = capsys.readouterr().out
    assert "undecided: boat loses 11% of its score" in printed
    assert re.search("not testable: .*dog\n", printed)
    assert monitor.report_path in printed and "whole boxes" not in printed
    assert events(board.log_dir).Tags()["images"] == ["bias/boat"]


def test_a_gain_is_not_worded_as_a_negative_loss():
    verdict = cw.Verdict(1, "boat", "clean", -0.03, -0.1, 0.05, objects=20)
    assert str(verdict) == "boat loses none of its score out of context (-10% to 5%, 20 objects)."
