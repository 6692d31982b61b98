"""All three monitors under the ways in which people set up a Trainer and a model."""

import copy
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import (
    LambdaCallback,
    ModelCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import conceptwatch as cw
from tests.bias import worlds
from tests.networks import Lambda, Skips

from .training import (
    FIGURES,
    Module,
    all_monitors,
    assert_same_figures,
    dataset,
    loader,
    logged,
    trainer_with,
)

PRESETS = Path(__file__).parents[2] / "callbacks"


def figures(module, data, **options):
    trainer = trainer_with(*all_monitors(**options))
    trainer.validate(module, data, verbose=False)
    return logged(trainer, FIGURES)


class Checkpointed(Module):
    def forward(self, images):
        return checkpoint(self.net, images, use_reentrant=False)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(zip(*dataset().tensors, strict=True))


VARIANTS = {
    "compiled": lambda net: (torch.compile(Module(net), backend="eager"), loader()),
    "channels-last": lambda net: (Module(net).to(memory_format=torch.channels_last), loader()),
    "gradient checkpointing": lambda net: (Checkpointed(net), loader()),
    "SyncBatchNorm": lambda net: (Module(nn.SyncBatchNorm.convert_sync_batchnorm(net)), loader()),
    "an iterable data set": lambda net: (Module(net), DataLoader(Stream(), 3)),
}


def test_all_but_the_verdicts_pool_the_loaders():
    net, halves = Skips(), [DataLoader(Subset(dataset(), n), 2) for n in (range(5), range(5, 8))]
    split, whole = (
        {name: value for name, value in figures(Module(net), data).items() if name[:5] != "bias/"}
        for data in (halves, loader())
    )
    assert whole and split == pytest.approx(whole, abs=2e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_give_the_plain_figures(variant):
    net = Skips()
    assert_same_figures(
        figures(*VARIANTS[variant](copy.deepcopy(net))), figures(Module(net), loader())
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_cpus_figures():
    module, trainer = (
        Module().double(),
        trainer_with(*all_monitors(), accelerator="cuda", devices=1, precision=64),
    )
    plain = trainer_with(*all_monitors(), precision=64)
    for each in (trainer, plain):
        each.validate(module, loader(), verbose=False)
    assert_same_figures(logged(trainer, FIGURES), logged(plain, FIGURES))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed", "bf16-true"])
@pytest.mark.parametrize("kind", [worlds.Segmenter, worlds.Detector])
def test_alerts_on_a_gpu_with_deterministic_algorithms(kind, precision):
    pairs, monitors = worlds.scenes(), all_monitors(layers="concepts")
    data = worlds.batches(pairs if kind is worlds.Segmenter else worlds.boxed(pairs))
    options = {"accelerator": "cuda", "devices": 1, "precision": precision, "deterministic": True}
    try:
        trainer = trainer_with(*monitors, max_steps=2, **options)
        trainer.fit(worlds.Watched(kind(), [0.7]), data, data)
    finally:
        torch.use_deterministic_algorithms(False)
    assert monitors[0].alerts[0].reliance == pytest.approx(0.7, abs=0.02) and monitors[0].classes
    assert {name.split("/")[0] + "/" for name in logged(trainer, FIGURES)} == set(FIGURES)


@pytest.mark.parametrize(
    "options",
    [
        {"fast_dev_run": True},
        {"limit_val_batches": 1},
        {"val_check_interval": 1},
        {"inference_mode": False},
    ],
)
def test_trainer_flags(options):
    trainer = trainer_with(*all_monitors(), **options)
    trainer.fit(Module(), loader(), loader())
    assert {name.split("/")[0] + "/" for name in logged(trainer, FIGURES)} == set(FIGURES)


def test_weight_averaging_and_the_tuner_end_in_the_same_weights():
    def run(*monitors):
        lightning.seed_everything(0)
        module, averaging = Module(), StochasticWeightAveraging(0.01, swa_epoch_start=1)
        module.lr = 0.01
        trainer = trainer_with(*monitors, averaging, max_epochs=3)
        Tuner(trainer).lr_find(module, loader(), loader(), num_training=3, update_attr=False)
        trainer.fit(module, loader(), loader())
        assert bool(logged(trainer, "cost/")) or not monitors
        return module.state_dict()

    torch.testing.assert_close(run(*all_monitors()), run(), rtol=0, atol=0)


@pytest.mark.parametrize("passes", [5, 9, 14, 19, 24])
def test_ctrl_c_leaves_the_model_as_it_was(passes):
    def interrupt(*_):
        calls.append(1)
        if len(calls) == passes:
            raise KeyboardInterrupt

    calls, module = [], Module()
    before = {name: id(buffer) for name, buffer in module.named_buffers()}
    with module.net.head.register_forward_hook(interrupt), pytest.raises(SystemExit):
        trainer_with(*all_monitors()).validate(module, loader(), verbose=False)
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in module.modules())
    assert before == {name: id(buffer) for name, buffer in module.named_buffers()}
    assert torch.is_grad_enabled() and torch.ones(1, dtype=torch.half).dtype == torch.half


def test_every_n_epochs_leaves_nothing_stale_and_crashes_no_checkpoint(tmp_path):
    measured, saver = [], ModelCheckpoint(tmp_path, monitor="camiou/eigen_cam/bg")
    recorder = LambdaCallback(
        on_train_epoch_end=lambda t, _: measured.append(bool(logged(t, "cost/cam")))
    )
    monitors = (
        cw.CAMMonitor(channels=2, every_n_epochs=2),
        cw.FaithfulnessMonitor(objects=1, every_n_epochs=9),
    )
    trainer = trainer_with(*monitors, saver, recorder, max_epochs=5, enable_checkpointing=True)
    trainer.fit(Module(), loader(), loader())
    assert measured == [False, True, False, True, True] and monitors[1].layers
    assert 0 < saver.best_model_score <= 1


class Preset(worlds.Watched):
    def __init__(self):
        super().__init__(worlds.Detector())

    def val_dataloader(self):
        return worlds.batches(worlds.boxed(worlds.scenes(20)))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("light", "bias/reliance/1"),
        ("debias", "bias/reliance/1"),
        ("audit", "faithfulness/margin"),
        ("papers", "camiou/augmented_score_cam/fg"),
        ("tree_crowns", "camiou/crown_cam/fg"),
    ],
)
def test_presets(name, expected, monkeypatch):
    monkeypatch.setattr("sys.argv", ["main.py"])
    arguments = ["--config", str(PRESETS / f"{name}.yaml"), "--trainer.accelerator=cpu"]
    cli = LightningCLI(Preset, args=arguments, run=False, seed_everything_default=0)
    cli.model.net.reliance = 0.02
    assert expected in cli.trainer.validate(cli.model, verbose=False)[0]


def test_the_averaged_weights_are_measured_in_either_order():
    def run(order):
        lightning.seed_everything(0)
        trainer = trainer_with(*[WeightAveraging(), *all_monitors()][::order])
        trainer.fit(module := Module(), loader(), loader())
        assert_same_figures(logged(trainer, FIGURES), figures(module, loader()))

    run(1)
    run(-1)


def test_a_model_may_scale_its_input_in_place():
    net = Skips()
    in_place, plain = (
        Module(Lambda(f, net)) for f in (lambda x, n: n(x.div_(2)), lambda x, n: n(x / 2))
    )
    assert_same_figures(figures(in_place, loader()), figures(plain, loader()))


def test_the_last_of_max_steps_is_measured():
    trainer = trainer_with(cw.CAMMonitor(channels=1, every_n_epochs=9), max_epochs=-1, max_steps=4)
    trainer.fit(Module(), loader(), loader())
    assert logged(trainer, "camiou/")


def test_a_binary_mask_of_only_ignored_pixels_and_background_after_ordinary_ones():
    images, masks = dataset().tensors
    masks = torch.tensor([0, 1, 255])[masks]
    masks[5:][masks[5:] == 1] = 0
    trainer = trainer_with(cw.CAMMonitor(images=8))
    trainer.validate(
        Module(Skips(classes=1)), DataLoader(TensorDataset(images, masks)), verbose=False
    )
    assert logged(trainer, "camiou/")
