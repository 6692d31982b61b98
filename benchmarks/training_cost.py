"""What the three monitors add to the CamVid example, beside what their budgets allow.

python -m benchmarks.training_cost --data path/to/camvid
"""

import argparse
import logging
import tempfile
import time
from pathlib import Path

import lightning
import segmentation_models_pytorch as smp
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader

import conceptwatch as cw
from conceptwatch.callbacks.budget import STARTING_CREDIT
from examples.camvid import CamVid, Segmenter, read_class_names

from .timing import machine

BUDGETS = {"context_bias": 0.1, "faithfulness": 0.05, "cam": 0.05}


class Clock(lightning.Callback):
    """Times training and validation itself, and keeps what the monitors logged under ``cost/``."""

    def __init__(self):
        self.training, self.validating, self.costs = 0.0, [], []

    def on_train_epoch_start(self, *_):
        self.started = time.perf_counter()

    def on_validation_start(self, trainer, module):
        if not trainer.sanity_checking:
            self.training += time.perf_counter() - self.started
            self.started = time.perf_counter()

    def on_train_epoch_end(self, trainer, module):
        self.validating.append(time.perf_counter() - self.started)
        metrics = trainer.callback_metrics
        self.costs.append({k: float(metrics.get(f"cost/{k}/seconds", 0)) for k in BUDGETS})
        spent = ", ".join(f"{key} {seconds:.0f} s" for key, seconds in self.costs[-1].items())
        print(f"epoch {trainer.current_epoch}: {spent}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--logdir", default=tempfile.mkdtemp())
    options = parser.parse_args()
    logging.disable(logging.INFO)
    lightning.seed_everything(0, verbose=False)
    names, clock = read_class_names(options.data), Clock()
    train, val = CamVid(options.data / "train", flip=True), CamVid(options.data / "val")
    net = smp.Unet("tu-resnet18", encoder_weights=True, classes=len(names))
    lightning.Trainer(
        callbacks=[cw.ContextBiasMonitor(names), cw.FaithfulnessMonitor(), cw.CAMMonitor(), clock],
        logger=TensorBoardLogger(options.logdir, "training_cost", default_hp_metric=False),
        max_epochs=options.epochs,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        devices=1,
    ).fit(Segmenter(net, len(names)), DataLoader(train, 8, shuffle=True), DataLoader(val, 8))

    print(f"{machine()}\ntraining {clock.training:.0f} s")
    print(f"validation, with the monitors, {sum(clock.validating):.0f} s")
    print("| monitor | measured before the last epoch | spent | allowed | final measurement |")
    for key, share in BUDGETS.items():
        *earlier, final = (each[key] for each in clock.costs)
        allowed = f"{share * clock.training:.0f} s + {STARTING_CREDIT:.0f} s"
        count = f"{sum(map(bool, earlier))} of {len(earlier)}"
        print(f"| {key} | {count} | {sum(earlier):.0f} s | {allowed} | {final:.0f} s |")


if __name__ == "__main__":
    main()
