"""The monitors measure what the network gets in the user's step, for each data loader."""

import copy
import json
from functools import partial

import pytest
import torch
from torch.nn.functional import interpolate, pad
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

import conceptwatch as cw
from tests.bias.worlds import NAMES, Detector, Segmenter, Watched, batches, boxed, scenes

from .training import trainer_with


class Prepares(Watched):
    def __init__(self, net, prepare):
        super().__init__(net, [net.reliance] * 9)
        self.prepare, self.steps = prepare, 0

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.steps += 1
        self.net(self.prepare(torch.stack(list(batch[0]))))

    test_step = validation_step


def validated(module, loaders, **options):
    monitor = cw.ContextBiasMonitor(NAMES, concepts=False, **options)
    [logged, *_] = trainer_with(monitor).validate(module, loaders, verbose=False)
    return monitor, logged


def as_bytes(pairs):
    return [((200 * image + 1.4 * torch.rand_like(image)).byte(), own) for image, own in pairs]


PREPARATIONS = {
    "scaled": lambda x: x / 200,
    "mirrored": lambda x: x.flip(3) / 200,
    "upside down": lambda x: x.flip(2) / 200,
    "resized": lambda x: interpolate(x / 200, (48, 72)),
    "padded": lambda x: pad(x / 200, (0, 8, 0, 8)),
    "letterboxed": lambda x: pad(interpolate(x.flip(3) / 200, (48, 48)), (8, 8)),
    "brightened": lambda x: (x / 200) ** 1.5,
    "doubled": lambda x: torch.cat([x, x.flip(3)]) / 200,
}


@pytest.mark.parametrize("kind", [Segmenter, Detector])
@pytest.mark.parametrize("name", PREPARATIONS)
def test_the_labels_follow_what_the_step_does(name, kind):
    pairs = as_bytes(scenes() if kind is Segmenter else boxed(scenes()))
    module = Prepares(kind(0.6), PREPARATIONS[name])
    [boat] = validated(module, batches(pairs))[0].alerts
    assert boat.name == "boat" and boat.reliance == pytest.approx(0.6, abs=0.03)
    assert module.steps == 8


def test_a_step_that_changes_its_batch_in_place_and_goes_past_forward():
    class Inner(Prepares):
        def forward(self, images):
            return self.net(images)

        def validation_step(self, batch):
            self.net(batch[0].div_(50))
            assert 0.99 < batch[0].max() < 1.01

    pairs = [(50 * image, mask) for image, mask in scenes()]
    module = Inner(Segmenter(0.6), None)
    assert validated(module, batches(pairs))[0].alerts[0].reliance == pytest.approx(0.6, abs=0.02)
    [boat] = cw.audit(module, batches(pairs), NAMES, concepts=False).alerts
    assert boat.reliance == pytest.approx(0.6, abs=0.02)


def test_a_forward_that_prepares_as_the_step_does_is_not_prepared_twice():
    class Both(Prepares):
        def forward(self, images):
            return self.net(self.prepare(images))

    [boat] = validated(Both(Segmenter(0.6), lambda x: x / 200), batches(as_bytes(scenes())))[
        0
    ].alerts
    assert boat.reliance == pytest.approx(0.6, abs=0.03)


@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_the_final_weights_are_measured_on_prepared_images_too(sanity_steps):
    monitor, data = cw.ContextBiasMonitor(NAMES, concepts=False), batches(as_bytes(scenes()))
    module = Prepares(Segmenter(0.6), PREPARATIONS["mirrored"])
    trainer_with(monitor, max_steps=2, num_sanity_val_steps=sanity_steps).fit(module, data, data)
    assert monitor.alerts[0].reliance == pytest.approx(0.6, abs=0.03)


def test_sliding_windows_are_refused_at_the_start():
    module, data = Prepares(Segmenter(), lambda x: x[..., :14, :14]), batches(scenes())
    trainer = trainer_with(cw.ContextBiasMonitor(NAMES, concepts=False), num_sanity_val_steps=1)
    with pytest.raises(cw.SetupError, match=r"sliding window.*forward="):
        trainer.fit(module, data, data)
    assert trainer.global_step == 0
    task = cw.Segmentation(forward=lambda model, images: model(images))
    assert validated(module, data, task=task)[0].alerts


def all_wet():
    pairs = scenes(120)
    for image, mask in pairs:
        image[2, mask == 0] = 0.99
    return batches(pairs)


@pytest.mark.parametrize("order", [1, -1])
def test_each_loader_has_its_own_verdicts(order):
    loaders = [batches(scenes()), all_wet()][::order]
    monitor, logged = validated(Prepares(Segmenter(0.6), lambda x: x), loaders)
    boats = [each for each in monitor.verdicts if each.name == "boat"]
    assert [each.loader for each in boats] == [0, 1]
    assert [each.status for each in boats] == ["alert", "clean"][::order]
    figures = [logged["bias/reliance/boat"], logged["bias/reliance/boat/loader_1"]]
    assert figures == pytest.approx([0.6, 0][::order], abs=0.02)
    with open(monitor.report_path) as file:
        assert "boat (loader 1) loses" in str(json.load(file)["classes"])


@pytest.mark.parametrize("order", [1, -1])
def test_a_loader_without_masks_is_passed_over_with_a_word(order, capsys):
    bare = DataLoader([(image, 3) for image, _ in scenes(16)], 8)
    module = Prepares(Segmenter(0.6), lambda x: x)
    [boat] = validated(module, [batches(scenes()), bare][::order])[0].alerts
    assert f"passed over loader {1 - boat.loader}" in capsys.readouterr().out
    with pytest.raises(cw.SetupError, match="has no masks or boxes"):
        validated(module, [bare, bare])


def test_only_a_clean_verdict_clears_an_alert(capsys):
    changes = []
    monitor = cw.ContextBiasMonitor(NAMES, concepts=False, on_alert=changes.append)
    trainer, module = trainer_with(monitor, max_epochs=1), Prepares(Segmenter(0.4), lambda x: x)
    trainer.fit(module, batches(scenes(8)), batches(scenes()))
    module.net.reliance = 0.11
    trainer.test(module, batches(scenes(16)), verbose=False)
    assert monitor.verdicts[1].status == "undecided" and len(changes) == 1
    printed = capsys.readouterr().out
    assert "alert still open: boat" in printed and "cleared" not in printed
    module.net.reliance = 0
    trainer.test(module, batches(scenes()), verbose=False)
    assert [each.status for each in changes] == ["alert", "clean"]


@pytest.mark.filterwarnings("ignore:Total length")
@pytest.mark.parametrize("limit", [0, 1.0])
def test_the_release_check_fails_if_no_batch_ran(limit):
    monitor = cw.ContextBiasMonitor(NAMES, concepts=False, fail_on_alert=True)
    data = DataLoader([]) if limit else batches(scenes())
    with pytest.raises(cw.BiasCheckError, match="No batch ran"):
        trainer_with(monitor, limit_val_batches=limit).validate(Watched(Segmenter(0)), data)


class Counts(Prepares):
    """It keeps count before it calls the network, in each of the usual ways."""

    def __init__(self, call):
        super().__init__(Segmenter(0.6), call)
        self.mean, self.average = MeanMetric(), copy.deepcopy(self.net)
        self.register_buffer("seen", torch.zeros(()))

    def on_validation_epoch_start(self):
        self.mean.reset()

    def validation_step(self, batch, batch_idx):
        self.mean.update(batch[0].float())
        self.seen += len(batch[0])
        CALLS.append(batch_idx)
        self.prepare(self, batch[0], batch_idx)


CALLS = []
CALLS_OF_THE_NETWORK = {
    "one by one": lambda m, x, _: [m.net(each[None] / 200) for each in x],
    "each with its mirror image": lambda m, x, _: [
        m.net(torch.stack([each, each.flip(2)]) / 200) for each in x
    ],
    "past the hooks": lambda m, x, _: m.net.forward(x / 200),
    "by keyword": lambda m, x, _: m.net(images=x / 200),
    "an average": lambda m, x, _: m.average(x / 200),
    "not the first batch": lambda m, x, number: number and m.net(x / 200),
    "flipped at times": lambda m, x, number: m.net(x.flip(3) / 200 if number % 2 else x / 200),
    "padded at times": lambda m, x, number: m.net(pad(x / 200, (0, 8 * (number % 2)))),
}


@pytest.mark.parametrize("name", CALLS_OF_THE_NETWORK)
def test_however_the_network_is_called_the_step_runs_once(name):
    pairs, module = as_bytes(scenes()), Counts(CALLS_OF_THE_NETWORK[name])
    CALLS.clear()
    monitor = cw.ContextBiasMonitor(NAMES, concepts=False, model="net")
    trainer = trainer_with(monitor, max_epochs=1, num_sanity_val_steps=0)
    trainer.fit(module, batches(scenes(8)), batches(pairs))
    assert monitor.alerts[0].reliance == pytest.approx(0.6, abs=0.03)
    assert [*range(8)] == CALLS and module.seen == 60
    assert not any(each._forward_pre_hooks or "forward" in vars(each) for each in module.modules())


def test_a_trial_run_of_the_step_leaves_its_counts_as_they_were():
    module, data = Counts(CALLS_OF_THE_NETWORK["by keyword"]), batches(as_bytes(scenes()))
    del module.average
    trainer_with().validate(module, data, verbose=False)
    before = module.mean.compute(), module.mean.weight.clone(), module.seen.clone()
    assert cw.audit(module, data, NAMES, concepts=False).alerts
    assert before == (module.mean.compute(), module.mean.weight, module.seen)


@pytest.mark.parametrize("whole", [False, True])
def test_a_compiled_network_or_step_is_followed_and_not_compiled_again(whole):
    def compilations(*monitors):
        torch.compiler.reset()
        graphs, module = [], Prepares(Segmenter(0.6), PREPARATIONS["mirrored"])
        compiled = partial(torch.compile, backend=lambda graph, _: graphs.append(1) or graph)
        if whole:
            module.validation_step = compiled(module.validation_step)
        else:
            module.net = compiled(module.net)
        trainer_with(*monitors).validate(module, batches(as_bytes(scenes(64))), verbose=False)
        return len(graphs)

    monitor = cw.ContextBiasMonitor(NAMES, concepts=False)
    assert compilations(monitor) == compilations() > 0
    assert monitor.alerts[0].reliance == pytest.approx(0.6, abs=0.03)
