"""The clock decides only whether a validation is measured. The final weights always are."""

import math
import os
import signal
from types import SimpleNamespace

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    LambdaCallback,
    ModelCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.loggers import TensorBoardLogger

import conceptwatch as cw
from conceptwatch.callbacks import budget
from tests.bias.worlds import NAMES, Segmenter, Watched, batches, scenes

from .training import (
    FIGURES,
    Module,
    all_monitors,
    assert_same_figures,
    events,
    loader,
    logged,
    trainer_with,
)

EPOCH, MEASUREMENT = 100, 50


@pytest.fixture
def clock(monkeypatch):
    """A measurement takes 50 seconds of it. ``fit`` makes an epoch take 100."""
    clock, measure = SimpleNamespace(now=0), cw.ContextBiasMonitor._measure

    def slowly(*arguments):
        clock.now += MEASUREMENT
        return measure(*arguments)

    monkeypatch.setattr(budget, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(cw.ContextBiasMonitor, "_measure", slowly)
    return clock


def monitor_with(**options):
    return cw.ContextBiasMonitor(NAMES, **{"concepts": False} | options)


def fit(clock, *callbacks, epochs, module=None, ckpt_path=None, **options):
    """Returns the epochs that were measured."""
    measured, data = [], batches(scenes(40))

    def train(*_):
        clock.now += EPOCH

    def note(trainer, _):
        if math.isfinite(logged(trainer, "bias/").get("bias/alerts", math.nan)):
            measured.append(trainer.current_epoch)

    timer = LambdaCallback(on_train_epoch_start=train, on_train_epoch_end=note)
    trainer = trainer_with(*callbacks, timer, max_epochs=epochs, limit_train_batches=1, **options)
    module = module or Watched(Segmenter(), [0.7] * epochs)
    trainer.fit(module, data, data, ckpt_path=ckpt_path, weights_only=True)
    return measured


def test_it_spends_its_credit_and_its_share_and_no_more(clock, capsys):
    monitor, seen = monitor_with(), []
    watcher = type("Watcher", (LambdaCallback,), {})(
        on_train_epoch_end=lambda *_: seen.append(monitor.verdicts)
    )
    # The credit of 60 and 10 an epoch pay for 50 in these epochs. The last is always measured.
    assert fit(clock, monitor, watcher, epochs=16) == [0, 3, 8, 13, 15]
    assert all([v.status for v in own] == ["clean", "alert", "clean"] for own in seen)
    assert [own[1].tested_at for own in seen[:5]] == [None, 1, 1, None, 4]
    assert capsys.readouterr().out.count("skips some validations") == 1


def test_with_no_budget_every_validation_is_measured(clock):
    assert fit(clock, monitor_with(budget=None), epochs=4) == [0, 1, 2, 3]


def test_the_first_validation_is_measured_whatever_it_costs(clock, monkeypatch):
    monkeypatch.setattr(budget, "STARTING_CREDIT", 0)
    assert fit(clock, monitor_with(budget=1e-9), epochs=4) == [0, 3]


class Scheduled(Watched):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return [optimizer], [{"scheduler": plateau, "monitor": "bias/reliance/car"}]


@pytest.mark.parametrize("follower", ["early stop", "checkpoint", "file name", "scheduler"])
def test_what_something_depends_on_is_always_measured(clock, follower, tmp_path):
    callbacks = {
        "early stop": [EarlyStopping("bias/max_reliance", patience=9)],
        "checkpoint": [ModelCheckpoint(tmp_path, monitor="bias/reliance/boat")],
        "file name": [ModelCheckpoint(tmp_path, "{bias/alerts}", auto_insert_metric_name=False)],
        "scheduler": [],
    }[follower]
    module = Scheduled(Segmenter(), [0.7] * 4) if follower == "scheduler" else None
    options = {"epochs": 4, "module": module, "enable_checkpointing": True}
    assert fit(clock, monitor_with(), *callbacks, **options) == [0, 1, 2, 3]


def test_a_resumed_run_keeps_its_balance_and_its_verdicts(clock, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    assert fit(clock, monitor_with(), saver, epochs=10, enable_checkpointing=True) == [0, 3, 8, 9]
    path, calls = tmp_path / "epoch=4.ckpt", []
    with pytest.warns(UserWarning, match="ModelCheckpoint"):
        assert fit(clock, monitor_with(on_alert=calls.append), epochs=10, ckpt_path=path) == [8, 9]
    assert not calls and b"conceptwatch." not in path.read_bytes()


# As release 0.2.0 stored it, while the car waited for its turn.
BOAT = {"label": 1, "name": "boat", "status": "alert", "reliance": 0.7, "lower": 0.4, "upper": 0.9}
BOAT |= {"images": 20, "objects": 20, "swaps": 20, "neighbours": (), "leans_on": None, "reason": ""}
BOAT |= {"concepts": ({"layer": "concepts", "index": 2, "fall": 0.4, "context": 1.0},)}
EARLIER_STATES = {
    1: {"format_version": 1, "open_alerts": [1, 2]},
    2: {
        "format_version": 2,
        "allowance": {"income": 300.0, "balance": -12.5, "trained": 0},
        "open_alerts": [1, 2],
        "verdicts": [BOAT | {"tested_at": 1}],
        **{key: {1: 1} for key in ("explained", "drawn", "shown")},
    },
    3: {
        "format_version": 3,
        "budget": {"balance": 58.5, "last_cost": 1.4},
        "open_alerts": [(0, 1), (0, 2)],
        "verdicts": [BOAT | {"tested_at": 1, "loader": 0, "test": "background", "loss": 0.7}],
        "pictured": 2,
    },
}


@pytest.mark.parametrize("version", EARLIER_STATES)
def test_a_checkpoint_of_an_earlier_format_keeps_its_alerts(clock, tmp_path, version):
    saver, calls, seen = ModelCheckpoint(tmp_path), [], []
    fit(clock, saver, epochs=1, enable_checkpointing=True)
    saved = torch.load(saver.best_model_path, weights_only=True)
    saved["callbacks"] = {"ContextBiasMonitor": EARLIER_STATES[version]}
    torch.save(saved, saver.best_model_path)
    monitor = monitor_with(on_alert=calls.append, every_n_epochs=3)
    watcher = type("Watcher", (LambdaCallback,), {})(
        on_train_epoch_end=lambda *_: seen.append(monitor.verdicts)
    )
    fit(clock, monitor, watcher, epochs=3, ckpt_path=saver.best_model_path)
    assert [alert.label for alert in monitor.alerts] == [1]
    assert [(call.label, call.status) for call in calls] == [(2, "clean")]
    if version > 1:
        assert str(seen[0][0]).endswith("carry it: concepts #2; as of step 1.")


class Stalled(Module):
    def validation_step(self, batch):
        self.log("loss", 1.0, batch_size=1)


ENDINGS = {
    "early stopping": lambda: ([EarlyStopping("loss", patience=1)], {}),
    "max_time": lambda: ([], {"max_time": {"milliseconds": 1}}),
    "max_steps within an epoch": lambda: ([], {"max_steps": 7}),
    "max_steps before any validation": lambda: ([], {"max_steps": 2, "num_sanity_val_steps": 0}),
    "a fractional interval": lambda: ([], {"max_epochs": 2, "val_check_interval": 0.4}),
    "rare validations": lambda: (
        [],
        {"max_epochs": 2, "check_val_every_n_epoch": 5, "num_sanity_val_steps": 0},
    ),
    "weight averaging": lambda: ([WeightAveraging()], {"max_steps": 7}),
    "SWA": lambda: ([StochasticWeightAveraging(0.01, swa_epoch_start=1)], {"max_epochs": 3}),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_final_weights_are_measured_and_summed_up(ending, tmp_path, capsys):
    (callbacks, options), module, board = ENDINGS[ending](), Stalled(), TensorBoardLogger(tmp_path)
    monitors = all_monitors(every_n_epochs=20)
    options = {"max_epochs": 9, "logger": board, "enable_progress_bar": True} | options
    trainer = trainer_with(*monitors, *callbacks, limit_val_batches=2, **options)
    trainer.fit(module, loader(20), loader(12))
    assert capsys.readouterr().out.count(f"all verdicts are in {monitors[0].report_path}") == 1
    assert f"step-{trainer.global_step}" in monitors[0].report_path
    again = trainer_with(*all_monitors(), limit_val_batches=2)
    again.validate(module, loader(12), verbose=False)
    assert_same_figures(logged(trainer, FIGURES), logged(again, FIGURES))
    assert events(board.log_dir).Scalars("camiou/eigen_cam/fg")[-1].value == pytest.approx(
        logged(again, FIGURES)["camiou/eigen_cam/fg"], abs=2e-4
    )


def test_the_final_measurement_gets_batches_as_validation_step_does():
    class Prepares(Watched):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return (
                [batch[0] / 255, batch[1]]
                if self.trainer.validating and not self.training
                else batch
            )

    monitor, data = monitor_with(), batches([(255 * x, y) for x, y in scenes(40)])
    trainer_with(monitor, max_steps=1).fit(Prepares(Segmenter(), [0.7]), data, data)
    assert monitor.alerts[0].reliance == pytest.approx(0.7, abs=0.01)


def test_weights_that_are_put_in_only_for_validation_stay_the_ones_measured():
    def scale(factor):
        return lambda _, module: module.net.concepts.weight.data[2].mul_(factor)

    averaging = LambdaCallback(on_validation_start=scale(2**-20), on_validation_end=scale(2**20))
    monitor, data = monitor_with(), batches(scenes(40))
    trainer_with(monitor, averaging, max_epochs=1).fit(Watched(Segmenter(), [0.3]), data, data)
    assert monitor.verdicts[1].reliance == pytest.approx(0, abs=0.01)


def test_a_run_that_ends_on_a_measured_validation_is_not_measured_again(clock):
    stopper = EarlyStopping("bias/max_reliance", patience=1)
    assert fit(clock, monitor_with(), stopper, epochs=9) == [0, 1]
    assert clock.now == 2 * (EPOCH + MEASUREMENT)


@pytest.mark.skipif(os.name == "nt", reason="needs signals")
@pytest.mark.parametrize("kind", [cw.ContextBiasMonitor, cw.FaithfulnessMonitor, cw.CAMMonitor])
@pytest.mark.parametrize("stage", ["fit", "validate"])
@pytest.mark.filterwarnings("ignore:.*SIGTERM")
def test_sigterm_ends_a_measurement_at_the_next_pass_and_then_the_run(kind, stage):
    class Signals(lightning.Callback):
        def on_validation_batch_end(self, trainer, module, *_):
            if not trainer.sanity_checking:
                module.net.head.register_forward_hook(self.count)

        def count(self, *_):
            passes.append(1)
            os.kill(os.getpid(), signal.SIGTERM)

    passes, trainer = [], trainer_with(kind(), Signals(), max_epochs=3)
    with pytest.raises(SystemExit):
        getattr(trainer, stage)(Module(), *[loader(batch_size=8)] * (1 + (stage == "fit")))
    assert len(passes) == 1 and trainer.current_epoch <= 1


@pytest.mark.parametrize("share", [0, -1, "25%", math.nan])
def test_a_budget_is_a_share(share):
    with pytest.raises(cw.SetupError, match="share of the training"):
        cw.CAMMonitor(budget=share)
