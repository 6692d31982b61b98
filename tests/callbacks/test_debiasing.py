import json
import pickle
import sys
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader

import conceptwatch as cw
from conceptwatch.demo.model import Segmenter as DemoModule
from conceptwatch.demo.scenes import scenes as demo_scenes
from tests.bias.worlds import BOAT, NAMES, Detector, Segmenter, Watched, batches, boxed, scenes

from .training import events, logged, trainer_with


class Learner(Watched):
    """Its ``memory`` depends on every pixel that it trained on. The network stays as it is."""

    def __init__(self, net, reliances):
        super().__init__(net.requires_grad_(False), reliances)
        self.memory, self.out_of_context = torch.nn.Parameter(torch.zeros(4, 24, 24)), {}

    def training_step(self, batch):
        images = torch.stack(list(batch[0]))
        odd = (images[:, 0].amax((1, 2)) > 0.5) != (images[:, 2].mean((1, 2)) > 0.5)
        self.out_of_context[self.current_epoch] = self.out_of_context.get(
            self.current_epoch, 0
        ) + int(odd.sum())
        return (self.memory - images).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD([self.memory], 1.0)


def monitor():
    return cw.ContextBiasMonitor(NAMES, concepts=False)


def fit(reliances, *callbacks, kind=Segmenter, resume=None, **options):
    module, pairs = Learner(kind(), reliances), scenes()
    data = batches(boxed(pairs) if kind is Detector else pairs)
    trainer = trainer_with(*callbacks, max_epochs=len(reliances), **options)
    trainer.fit(module, data, data, ckpt_path=resume)
    return module, trainer


@pytest.mark.parametrize("kind", [Segmenter, Detector])
def test_an_alert_starts_it_and_a_clean_verdict_eases_it_off(kind, tmp_path, capsys):
    watcher, cure = monitor(), cw.ContextDebiasing()
    logger = TensorBoardLogger(tmp_path, "", "")
    module, trainer = fit([0, 0.7, 0.7, 0, 0], watcher, cure, kind=kind, logger=logger)
    assert [count > 0 for count in module.out_of_context.values()] == [0, 0, 1, 1, 1]
    assert [*cure.treatments] == [BOAT] and cure.treatments[BOAT].state == "cured"
    assert cure.treatments[BOAT].before.reliance == pytest.approx(0.7, abs=0.05)
    written = events(tmp_path)
    rates = [each.value for each in written.Scalars("debias/rate/boat")]
    assert rates == pytest.approx([0.15, 0.225, 0.15, 0.1])
    assert "debias/batch" in written.Tags()["images"]
    assert logged(trainer, "debias/score") == {"debias/score/boat": pytest.approx(0.9, abs=0.01)}
    assert "boat no longer needs its surroundings" in capsys.readouterr().out
    assert "no longer needs its surroundings" in Path(watcher.html_path).read_text("utf-8")


@pytest.mark.parametrize(("reliance", "exempt"), [(0, []), (0.7, ["boat"])])
def test_without_a_class_to_treat_the_weights_are_bit_identical(reliance, exempt):
    plain, _ = fit([reliance] * 2)
    module, _ = fit([reliance] * 2, monitor(), cw.ContextDebiasing(exempt=exempt))
    assert torch.equal(module.memory, plain.memory)


def test_a_named_class_is_treated_from_the_first_epoch_also_in_half_precision():
    options = {"num_sanity_val_steps": 0, "precision": "bf16-mixed"}
    module, _ = fit([0], cw.ContextDebiasing("boat"), monitor(), **options)
    assert module.out_of_context[0] > 0


def test_a_resumed_run_ends_with_the_same_weights(tmp_path):
    def run(seed=0, **options):
        saver = ModelCheckpoint(tmp_path / str(len(options) + seed), "{epoch}", save_top_k=-1)
        callbacks = monitor(), cw.ContextDebiasing(seed=seed), saver
        return fit([0.7] * 4, *callbacks, enable_checkpointing=True, **options)[0].memory

    whole = run()
    with pytest.warns(UserWarning, match="dirpath has changed"):
        assert torch.equal(run(resume=tmp_path / "0" / "epoch=1.ckpt"), whole)
    assert not torch.equal(run(seed=2), whole)


@pytest.mark.filterwarnings("ignore:.*ModelCheckpoint")
def test_it_can_be_added_on_a_resume_and_copied_during_fit(tmp_path):
    saver, cure, copies = ModelCheckpoint(tmp_path), cw.ContextDebiasing("boat"), []
    fit([0.7], monitor(), saver, enable_checkpointing=True)
    copier = LambdaCallback(on_train_epoch_end=lambda *_: copies.append(pickle.dumps(cure)))
    module, _ = fit([0.7] * 2, monitor(), cure, copier, resume=saver.best_model_path)
    assert module.out_of_context[1] > 0 and BOAT in pickle.loads(copies[0]).treatments


def test_without_validation_it_needs_named_classes():
    with pytest.raises(cw.SetupError, match="no validation"):
        fit([0], monitor(), cw.ContextDebiasing(), limit_val_batches=0)
    module, _ = fit([0], monitor(), cw.ContextDebiasing("boat"), limit_val_batches=0)
    assert module.out_of_context[0] > 0


class SavesTreatments(lightning.Callback):
    def __init__(self, cure, folder):
        self.cure, self.folder = cure, folder

    def on_train_end(self, trainer, module):
        found = [repr(self.cure.treatments), module.out_of_context[1] > 0]
        Path(self.folder, f"{trainer.global_rank}.json").write_text(json.dumps(found))


@pytest.mark.skipif(sys.platform == "win32", reason="needs gloo")
def test_two_processes_treat_alike(tmp_path):
    cure = cw.ContextDebiasing()
    callbacks = monitor(), cure, SavesTreatments(cure, tmp_path)
    fit([0.7] * 2, *callbacks, devices=2, strategy="ddp_spawn")
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first == second and first[1] and "rate=0.22" in first[0]


def test_it_backs_off_where_rocks_look_like_boats(capsys):
    cure = cw.ContextDebiasing()
    training, validation = (
        DataLoader(demo_scenes(count, seed, 48, look_alike=True), 8, shuffle=seed == 1)
        for count, seed in ((480, 1), (180, 2))
    )

    def stop(trainer, module):
        trainer.should_stop = any(each.rate == 0 for each in cure.treatments.values())

    stopper = LambdaCallback(on_train_epoch_end=stop)
    trainer_with(monitor(), cure, stopper, max_epochs=16).fit(DemoModule(4), training, validation)
    assert cure.treatments[BOAT].state == "backed off"
    assert "boat is no longer treated" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        (lambda: [cw.ContextDebiasing()], "also needs a cw.ContextBiasMonitor"),
        (lambda: [monitor(), cw.ContextDebiasing("boot")], "boot"),
        (lambda: [monitor(), cw.ContextDebiasing(7)], "no class 7"),
        (lambda: [monitor(), cw.ContextDebiasing("boat", exempt=1)], "boat is in both"),
    ],
)
def test_a_wrong_set_up_is_refused(callbacks, message):
    with pytest.raises(cw.SetupError, match=message):
        fit([0], *callbacks())


def test_a_batch_with_depth_is_refused_before_the_first_step():
    data = [{"image": image, "mask": mask, "depth": image[:1]} for image, mask in scenes()]
    trainer, loader = trainer_with(monitor(), cw.ContextDebiasing()), DataLoader(data, 8)
    with pytest.raises(cw.SetupError, match="depth"):
        trainer.fit(Learner(Segmenter(), [0, 0]), loader, loader)
    assert trainer.global_step == 0
