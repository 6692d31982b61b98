"""A monitor fails at the start or not at all, and never changes training."""

import copy
import gc
import random

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import conceptwatch as cw
from conceptwatch.callbacks.background import wait_for_background
from conceptwatch.relevance.graph import Graph
from conceptwatch.tracing.tape import Node
from tests.bias import worlds
from tests.networks import Lambda, Skips, conv

from .training import (
    FIGURES,
    NAMES,
    Module,
    all_monitors,
    assert_same_figures,
    dataset,
    loader,
    logged,
    trainer_with,
)


def restless_network():
    net = nn.Sequential(nn.LazyConv2d(3, 1), Skips().train(), nn.Dropout(0.2), conv(3, 3))
    net[1].first.eval().requires_grad_(False)
    return net


@pytest.mark.filterwarnings("ignore:Found .* in eval mode")
@pytest.mark.parametrize("sanity_steps", [0, 2])
@pytest.mark.parametrize("rule", ["zplus", "gradient"])
def test_training_is_bit_identical(tmp_path, sanity_steps, rule):
    def run(*callbacks):
        lightning.seed_everything(3)
        module, logger = Module(restless_network()), TensorBoardLogger(tmp_path)
        options = {"num_sanity_val_steps": sanity_steps, "val_check_interval": 0.5}
        trainer = trainer_with(*callbacks, logger=logger, **options)
        trainer.fit(module, loader(16, shuffle=True), loader())
        assert bool(logged(trainer)) == bool(callbacks)
        return {
            "weights and buffers": module.state_dict(),
            "optimiser": trainer.optimizers[0].state_dict()["state"],
            "random": [torch.get_rng_state(), random.random(), np.random.rand()],
            "modes": [part.training for part in module.modules()],
            "frozen": [parameter.requires_grad for parameter in module.parameters()],
        }

    torch.testing.assert_close(run(*all_monitors(rule)), run(), rtol=0, atol=0)


def hidden_state(own):
    own.hidden.mul_(0.9).add_(0.05)
    return own.hidden.clone()


def growing(own):
    own.notes["seen"].append(1)
    own.notes["state"].calls += 1
    return 1 / len(own.notes["seen"]) + 1 / own.notes["state"].calls


def first_use(own):
    own.later = getattr(own, "later", 0) + 1
    return min(1, own.later / 20)


def replaced(own):
    own.hidden.data = 0.99 * own.hidden.data
    return own.hidden.clone()


class Tally:
    def __init__(self):
        self.calls = 0


GAINS = {
    "random": lambda own: random.random(),
    "numpy": lambda own: np.random.rand(),
    "its own generators": lambda own: own.dice.random() * torch.rand((), generator=own.generator),
    "a new attribute": first_use,
    "a tensor changed in place": hidden_state,
    "containers": growing,
    "data changed in place": lambda own: own.hidden.data.mul_(0.99).clone(),
    "data replaced": replaced,
}


@pytest.mark.parametrize("gain", GAINS)
def test_a_model_with_a_state_of_its_own_trains_bit_identically(gain):
    class Stateful(Module):
        def __init__(self):
            super().__init__()
            self.hidden, self.notes = (
                torch.ones(()),
                {"seen": [], "state": Tally()},
            )
            self.dice, self.generator = np.random.default_rng(0), torch.Generator().manual_seed(0)

        def forward(self, images):
            return self.net(images * GAINS[gain](self))

    def run(*monitors):
        lightning.seed_everything(0)
        trainer = trainer_with(*monitors, max_steps=5, max_epochs=9)
        trainer.fit(module := Stateful(), loader(), loader())
        assert len(logged(trainer, "cost/")) >= 2 * len(monitors)
        return module.state_dict(), random.random(), np.random.rand(), torch.rand(())

    noisy = cw.Segmentation(batch=lambda batch: (random.random(), np.random.rand(), batch)[2])
    torch.testing.assert_close(run(*all_monitors(task=noisy)), run(), rtol=0, atol=0)


@pytest.mark.parametrize(("sanity_steps", "every"), [(0, 3), (2, 3), (2, None)])
@pytest.mark.filterwarnings("ignore:Be aware", "ignore:You.re resuming")
def test_a_fault_in_the_check_after_a_resume_costs_one_measurement(tmp_path, sanity_steps, every):
    def fails_once(output):
        if faults:
            raise faults.pop()
        return output

    def monitor():
        return cw.ContextBiasMonitor(task=cw.Segmentation(output=fails_once))

    faults, saver = [], ModelCheckpoint(tmp_path, every_n_train_steps=every)
    trainer_with(monitor(), saver, enable_checkpointing=True).fit(Module(), loader(), loader())
    faults.append(torch.OutOfMemoryError("once"))
    resumed = trainer_with(monitor(), max_epochs=4, num_sanity_val_steps=sanity_steps)
    with pytest.warns(RuntimeWarning, match="once") as caught:
        resumed.fit(Module(), loader(), loader(), ckpt_path=saver.best_model_path)
    assert sum("lost the figures" in str(each.message) for each in caught) == 1
    assert resumed.current_epoch == 4 and logged(resumed)


def test_what_a_forward_logs_is_unchanged_and_odd_tensors_and_copies_do_no_harm():
    class Logs(Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mask", torch.ones(3, dtype=torch.bool))
            self.unused = nn.LazyLinear(2)

        def forward(self, images):
            self.log("brightness", images.mean(), batch_size=1)
            return self.net(images)

        def validation_step(self, batch):
            self(batch[0])
            copy.deepcopy(self.trainer.callbacks)

    def brightness(*monitors):
        trainer = trainer_with(*monitors)
        trainer.fit(Logs(), loader(), loader())
        assert bool(logged(trainer)) == bool(monitors)
        return logged(trainer, "brightness")

    assert brightness(*all_monitors()) == brightness()


def test_a_missing_rule_does_not_cost_the_verdicts(capsys):
    module = worlds.Watched(Lambda(lambda x, net: net(x).atan().tan(), worlds.Segmenter()))
    monitor = cw.ContextBiasMonitor(worlds.NAMES)
    trainer_with(monitor).validate(module, worlds.batches(worlds.scenes()), verbose=False)
    assert [alert.name for alert in monitor.alerts] == ["boat"] and not monitor.classes
    assert "cw.register_rule('tan', kind)" in capsys.readouterr().out


def small_masks():
    images, masks = dataset().tensors
    return DataLoader(TensorDataset(images, masks[:, ::2, ::2]), 4)


MISTAKES = {
    "No layer is named 'nope'": lambda: ({"layers": ["nope"]}, Module(), loader()),
    "but its image is 16×24": lambda: ({}, Module(), small_masks()),
    "'atan' in module 'net.1'": lambda: (
        {"swaps": False},
        Module(nn.Sequential(Skips(), Lambda(torch.atan))),
        loader(),
    ),
    r"no submodule. Choose from \['net'\]": lambda: ({"model": "model"}, Module(), loader()),
    "2 names, but the model has 3": lambda: ({"class_names": NAMES[:2]}, Module(), loader()),
}


@pytest.mark.parametrize("message", MISTAKES)
@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_a_mistake_stops_the_run_before_the_first_step(message, sanity_steps):
    options, module, data = MISTAKES[message]()
    trainer = trainer_with(cw.ContextBiasMonitor(**options), num_sanity_val_steps=sanity_steps)
    with pytest.raises(cw.SetupError, match=message):
        trainer.fit(module, data, data)
    assert trainer.global_step == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_names": "boat"}, "must be a list"),
        ({"class_names": {"boat": 0}}, "dict from index to name"),
        ({"model": nn.ReLU()}, "takes the name"),
        ({"objects_per_class": 0}, "at least 1"),
    ],
)
def test_wrong_arguments(options, message):
    with pytest.raises(cw.SetupError, match=message):
        cw.ContextBiasMonitor(**options)


def test_two_monitors_of_a_kind_are_refused():
    trainer = trainer_with(cw.FaithfulnessMonitor(), cw.FaithfulnessMonitor(rule="gamma"))
    with pytest.raises(cw.SetupError, match="same tags"):
        trainer.validate(Module(), loader())


@pytest.mark.parametrize("where", ["batch", "output"])
def test_a_later_fault_costs_one_validation_and_leaves_nothing_stale(where):
    def fails_in_epoch_1(value):
        if trainer.current_epoch == 1:
            raise torch.OutOfMemoryError("no memory")
        return value

    history = []
    recorder = LambdaCallback(on_train_epoch_end=lambda t, _: history.append(bool(logged(t))))
    monitor = cw.ContextBiasMonitor(task=cw.Segmentation(**{where: fails_in_epoch_1}))
    trainer = trainer_with(monitor, recorder, max_epochs=3)
    with pytest.warns(RuntimeWarning, match="lost the figures of step 4.*no memory"):
        trainer.fit(Module(), loader(), loader())
    assert history == [True, False, True]


def test_nan_weights_give_a_reason_and_no_number(capsys):
    module, trainer = Module(), trainer_with(cw.ContextBiasMonitor())
    module.net.deep[0].weight.data.fill_(torch.nan)
    trainer.validate(module, loader(), verbose=False)
    assert logged(trainer) == {}
    assert "NaN or infinite on 8 of the sampled images" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:You passed `Trainer.*16-mixed")
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-mixed", "16-true", "64-true"])
def test_every_precision_gives_the_float32_figures(precision):
    module, trainer = Module(), trainer_with(*all_monitors(), precision=precision)
    trainer.validate(module, loader(), verbose=False)
    images, masks = dataset().tensors
    rounded = DataLoader(TensorDataset(images.to(module.dtype).float(), masks))
    plain = trainer_with(*all_monitors())
    plain.validate(copy.deepcopy(module).float(), rounded, verbose=False)
    actual, expected = logged(trainer, FIGURES), logged(plain, FIGURES)
    # Swaps run in the run's own precision.
    swapped = {name: actual[name] for name in actual if name.startswith("bias/")}
    assert swapped == pytest.approx({name: expected[name] for name in swapped}, abs=0.02)
    assert_same_figures(actual, expected | swapped)


def test_no_record_waits_for_the_garbage_collector():
    def count():
        return sum(type(each) in (Node, Graph) for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = count()
        trainer_with(*all_monitors()).validate(Module(), loader(), verbose=False)
        assert count() == before
    finally:
        gc.enable()


def test_nothing_grows_over_30_validations():
    def count(trainer, module):
        wait_for_background()
        gc.collect()
        hooks = sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in module.modules())
        counts.append((hooks, sum(type(each) is torch.Tensor for each in gc.get_objects())))

    counts = []
    counter = LambdaCallback(
        on_train_epoch_end=lambda t, m: count(t, m) if t.current_epoch in (14, 29) else None
    )
    trainer_with(*all_monitors(), counter, max_epochs=30).fit(Module(), loader(4), loader(4))
    assert counts[0] == counts[1] and counts[0][0] == 0
