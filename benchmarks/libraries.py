"""Do the three monitors work with no argument on today's libraries, and are they right there?

python -m benchmarks.libraries

Each tiny model is trained on scenes in which boats are always on water and rocks on land look like
them. So a boat should get an alert, and a car be clean.
"""

import argparse
import logging
import math
import tempfile
import warnings
from contextlib import redirect_stdout
from pathlib import Path

import lightning
import pytorch_lightning
import torch
from lightning.pytorch.loggers import TensorBoardLogger

import conceptwatch as cw
from conceptwatch.demo.scenes import BOAT, CAR

from .setups import SETUPS

COLUMNS = (
    *("set-up", "lines of adapter", "boat", "car", "restored by the boat's concepts"),
    *("explanation on the car", "faithful layers", "FG of (Crown-,) Score-, Eigen- and Grad-CAM"),
)
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


def trainer_for(module):
    is_new = isinstance(module, lightning.LightningModule)
    return lightning.Trainer if is_new else pytorch_lightning.Trainer


def trained(name: str, folder: Path | None = None):
    """Its weights are kept in ``folder`` for the next run."""
    setup = SETUPS[name]
    torch.manual_seed(0)
    module = setup.module()
    if folder is not None and (folder / f"{name}.pt").exists():
        module.load_state_dict(torch.load(folder / f"{name}.pt"))
        return module

    def optimizers():
        optimizer = torch.optim.AdamW(module.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, setup.rate, setup.steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    module.configure_optimizers = optimizers
    with tempfile.TemporaryDirectory() as scratch:
        trainer_for(module)(
            max_steps=setup.steps,
            devices=1,
            logger=False,
            default_root_dir=scratch,
            limit_val_batches=0,
            **QUIET,
        ).fit(module, setup.loader(1600, seed=1, shuffle=True))
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(module.state_dict(), folder / f"{name}.pt")
    return module


def watched(name: str, module, folder: Path, images: int = 240):
    monitors = cw.ContextBiasMonitor(), cw.FaithfulnessMonitor(), cw.CAMMonitor()
    logger = TensorBoardLogger(folder, name, "", default_hp_metric=False)
    trainer = trainer_for(module)(callbacks=list(monitors), devices=1, logger=logger, **QUIET)
    trainer.validate(module, SETUPS[name].loader(images, seed=2), verbose=False)
    return monitors


def on_object(monitor: cw.ContextBiasMonitor) -> float:
    """The share of the car's explanation that lies on the car, as the mean over the layers."""
    layers = [layer for found in monitor.classes if found.label == CAR for layer in found.layers]
    return 1 - float(torch.tensor([layer.context for layer in layers] or [math.nan]).nanmean())


def row(name: str, bias, faithfulness, maps) -> str:
    verdicts = {each.label: each for each in bias.verdicts}
    faithful = sum(layer.beats_random for layer in faithfulness.layers)
    cells = [
        name,
        "0",
        *(f"{verdicts[k].status}, {verdicts[k].reliance:.2f}" for k in (BOAT, CAR)),
        f"{verdicts[BOAT].restored:.2f}",
        f"{on_object(bias):.2f}",
        f"{faithful} of {len(faithfulness.layers)}",
        " / ".join(f"{sides['fg']:.2f}" for sides in maps.figures.values()),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--folder", type=Path, default=Path("runs/libraries"))
    options = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning|pytorch_lightning|torch")
    print(f"| {' | '.join(COLUMNS)} |\n|" + " --- |" * len(COLUMNS))
    for name in options.setups:
        with redirect_stdout(None):
            monitors = watched(name, trained(name, options.folder / "weights"), options.folder)
        print(row(name, *monitors), flush=True)


if __name__ == "__main__":
    main()
