"""Two processes give the figures of one, and never wait for each other in vain."""

import json
import sys
import warnings
from functools import partial
from itertools import count
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.strategies import FSDPStrategy
from torch.utils.data import DataLoader, TensorDataset

import conceptwatch as cw
from conceptwatch.callbacks import budget
from tests.bias.worlds import Additive, Segmenter, Watched, batches, scenes

from .training import (
    FIGURES,
    Module,
    all_monitors,
    dataset,
    loader,
    logged,
    trainer_with,
)

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="needs gloo"),
    pytest.mark.filterwarnings("ignore:Using `DistributedSampler`"),
]


class SavesFigures(lightning.Callback):
    def __init__(self, folder):
        self.folder, self.history = folder, []

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.history.append(logged(trainer, (*FIGURES, "cost/context_bias/objects")))
            Path(self.folder, f"{trainer.global_rank}.json").write_text(json.dumps(self.history))


def histories(folder, devices, run, monitors):
    options = {
        "strategy": "ddp_spawn" if devices > 1 else "auto",
        "default_root_dir": folder / str(devices),
    }
    run(
        trainer_with(
            *monitors,
            SavesFigures(folder),
            devices=devices,
            max_epochs=3,
            limit_train_batches=1,
            **options,
        )
    )
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(devices)]


def test_uneven_shards_of_which_one_has_no_object(tmp_path):
    images, masks = dataset(7).tensors
    masks[1::2] = 255
    data, module = DataLoader(TensorDataset(images, masks), 2), Module()
    [[alone]], shared = (
        histories(tmp_path, n, lambda t: t.validate(module, data), all_monitors()) for n in (1, 2)
    )
    for [figures] in shared:
        assert figures == pytest.approx(alone, abs=2e-4) and any(
            "camiou" in name for name in figures
        )


class FailsOnce(Watched):
    """On one process, in the second epoch, and only while it is explained."""

    def forward(self, images):
        if (self.global_rank, self.current_epoch, self.trainer.world_size) == (0, 1, 2):
            raise torch.OutOfMemoryError("no memory")
        return self.net(images)

    def on_fit_start(self):
        warnings.filterwarnings("ignore", ".*lost the figures")

    def training_step(self, batch):
        return 0 * sum(parameter.sum() for parameter in self.parameters())


def test_alerts_in_fit_and_a_fault_on_one_rank(tmp_path):
    def fit(trainer):
        trainer.fit(FailsOnce(Additive(), [1] * 3), batches(scenes(8)), batches(scenes(41)))

    [alone], shared = (
        histories(tmp_path, n, fit, all_monitors(layers="net.concepts")) for n in (1, 2)
    )
    assert alone[0]["bias/alerts"] == 1
    for before, during, after in shared:
        assert during == {} and before == after == pytest.approx(alone[0], abs=2e-4)
    assert len([*(tmp_path / "2" / "conceptwatch").glob("*.json")]) == 2


def test_a_strategy_that_splits_the_model_is_refused():
    class Sharded:
        strategy, callbacks = FSDPStrategy(), [cw.CAMMonitor()]

    with pytest.raises(cw.SetupError, match="FSDPStrategy splits it"):
        Sharded.callbacks[0].setup(Sharded, Module(), "fit")


def test_the_sample_is_the_same_when_it_is_a_part_of_the_set_and_lies_on_disk(tmp_path):
    def monitors():
        return [cw.ContextBiasMonitor(layers="net.concepts", max_swaps=40, memory_gb=1e-4)]

    def validate(trainer):
        trainer.validate(Watched(Additive(0.7)), batches(scenes(301)), verbose=False)

    [[alone]], shared = (histories(tmp_path, n, validate, monitors()) for n in (1, 3))
    assert alone["bias/alerts"] == 1 and all(figures == alone for [figures] in shared)


class SlowOnRank1(FailsOnce):
    def forward(self, images):
        return self.net(images)

    def on_fit_start(self):
        # This rank's clock says that a measurement took an hour.
        if self.global_rank == 1:
            budget.perf_counter = partial(next, count(0, 3600))


def test_rank_0_decides_for_all_whether_to_measure(tmp_path):
    def fit(trainer):
        trainer.fit(SlowOnRank1(Segmenter(), [0.7] * 3), batches(scenes(8)), batches(scenes(40)))

    for history in histories(tmp_path, 2, fit, [cw.ContextBiasMonitor(concepts=False)]):
        assert [figures["bias/alerts"] for figures in history] == [1, 1, 1]


class Final(SavesFigures):
    def on_fit_end(self, trainer, module):
        self.history = []
        self.on_validation_end(trainer, module)


def test_the_final_weights_have_rank_0s_batch_norm_statistics(tmp_path):
    module, options = Module(), {"strategy": "ddp_spawn", "devices": 2, "max_steps": 3}
    trainer = trainer_with(*all_monitors(), Final(tmp_path), **options)
    trainer.fit(module, loader(40), loader())
    again = trainer_with(*all_monitors())
    again.validate(module, loader(), verbose=False)
    [figures] = json.loads((tmp_path / "1.json").read_text())
    del figures["cost/context_bias/objects"]
    assert figures == pytest.approx(logged(again, FIGURES), abs=2e-4)
