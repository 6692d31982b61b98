"""Does ContextDebiasing remove planted biases? Four trainings of equal length are compared.

python -m benchmarks.planted_debiasing --data path/to/data

The truth comes from new scenes, with objects that training never saw and no pasted pixel.
"""

import argparse
import json
import logging
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean

import lightning
import numpy as np
import torch

import conceptwatch as cw

from .planted_models import NETWORKS, mean_score, seed_of
from .planted_scenes import CLASSES, COMPANION, CUED, FAR, World, loader, materials, stacked
from .timing import machine

ARMS = ("plain", "ContextDebiasing", "copy-paste", "unbiased")
EPOCHS, TRAINING_SCENES, VALIDATION_SCENES, TRUTH_SCENES = 6, 2400, 360, 150


class Learner(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net.to(memory_format=torch.channels_last)

    def training_step(self, batch):
        return self.net.loss(
            (batch[0] / 255).contiguous(memory_format=torch.channels_last), batch[1]
        )

    def validation_step(self, batch):
        self.net(batch[0] / 255)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), fused=True)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, steps, pct_start=0.15)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def copy_pasted(world: World, task: str, random):
    """Half of all scenes have their object on another scene's ground: its mask, or else its box."""
    scenes = []
    for number, label in enumerate(random.choice(CLASSES, TRAINING_SCENES)):
        image, mask = world.scene(label, world.cues(label, random), random, "train")
        if number % 2:
            other, own = random.choice(CLASSES), mask == label
            donor, labels = world.scene(other, world.cues(other, random), random, "train", True)
            labels[labels == other] = 0
            moved = own if task == "segmentation" else np.outer(own.any(1), own.any(0))
            image, mask = np.where(moved[..., None], image, donor), np.where(own, label, labels)
        scenes.append((image, mask))
    return stacked(scenes)


@torch.no_grad()
def false_positives(model, images, label: int) -> float:
    """The share of these images, which lack the class, in which the model finds it."""
    output = model(images / 255)
    if isinstance(output, torch.Tensor):
        return float(((output.argmax(1) == label).sum((1, 2)) >= 30).float().mean())
    return fmean(bool(((o["labels"] == label) & (o["scores"] >= 0.25)).any()) for o in output)


def truths(model, world: World, seed: int) -> dict[int, dict[str, float]]:
    random, found = np.random.default_rng(seed), {}

    def scenes(labels, contexts):
        pairs = zip(
            *(random.choice(each, TRUTH_SCENES) for each in (labels, contexts)), strict=True
        )
        return stacked([world.scene(k, world.cues(c, random), random, "val") for k, c in pairs])

    for label in CLASSES:
        others = [other for other in CLASSES if other != label]
        found[label] = {
            "in context": mean_score(model, *scenes([label], [label]), label),
            "out of context": mean_score(model, *scenes([label], others), label),
            "false positives": false_positives(model, scenes(others, CLASSES)[0], label),
        }
    return found


def run(case: dict, data: Path | None) -> dict:
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    seed, task, arm = seed_of({"seed": case["seed"]}), case["task"], case["arm"]
    source = "real" if data and case["seed"] % 2 else "generated"
    world = World(materials(source, data), "plain", "large", dict.fromkeys(CUED, 1.0))
    random, trained_in = np.random.default_rng(seed), world
    if arm == "unbiased":
        trained_in = replace(world, strengths=dict.fromkeys(CUED, 0.0))
    scenes = (
        copy_pasted(world, task, random)
        if arm == "copy-paste"
        else trained_in.training(TRAINING_SCENES, random)
    )
    torch.manual_seed(seed)
    module, callbacks = Learner(NETWORKS[task](COMPANION + 1)), []
    if arm == "ContextDebiasing":
        callbacks = [cw.ContextBiasMonitor(concepts=False), cw.ContextDebiasing()]
    validation = loader(world.validation(VALIDATION_SCENES, random), task, batch_size=40)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        lightning.Trainer(
            callbacks=callbacks,
            accelerator="cpu",
            max_epochs=EPOCHS,
            logger=False,
            default_root_dir=folder,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(module, loader(scenes, task, batch_size=16, shuffle=True), validation)
    found = truths(module.net.eval(), world, seed + 1)
    for verdict in callbacks[0].verdicts if callbacks else ():
        if verdict.label in found:
            treatment = callbacks[1].treatments.get(verdict.label)
            found[verdict.label] |= {"reliance": verdict.reliance, "status": verdict.status}
            found[verdict.label]["state"] = treatment and treatment.state
    return case | {"source": source, "classes": found}


def report(rows: list[dict]) -> None:
    def mean(task, arm, labels, key):
        own = (row for row in rows if (row["task"], row["arm"]) == (task, arm))
        return fmean(row["classes"][label][key] for row in own for label in labels)

    keys = "out of context", "in context", "false positives"
    closed = f"gap closed: all, {', '.join(FAR)}"
    print(f"| task | training | {' | '.join(keys)} | {closed} | drop of the others |")
    print("|" + " --- |" * 7)
    for task, arm in product(dict.fromkeys(row["task"] for row in rows), ARMS):
        gaps = []
        for labels in (CUED, *([label] for label in CUED)):
            own, plain, best = (
                mean(task, each, labels, keys[0]) for each in (arm, ARMS[0], ARMS[-1])
            )
            gaps.append(f"{(own - plain) / (best - plain):.0%}")
        others = set(CLASSES) - set(CUED)
        drop = 1 - mean(task, arm, others, keys[0]) / mean(task, arm, others, keys[1])
        figures = " | ".join(f"{mean(task, arm, CUED, key):.3f}" for key in keys)
        print(f"| {task} | {arm} | {figures} | {', '.join(gaps)} | {drop:.2f} |")
    treated = [c for row in rows for c in row["classes"].values() if c.get("state")]
    errors = [
        1 - c[keys[0]] / c[keys[1]] - c["reliance"]
        for c in treated
        if c["reliance"] == c["reliance"]
    ]
    states = {
        state: sum(c["state"] == state for c in treated)
        for state in ("cured", "treated", "backed off")
    }
    near = sum(abs(each) <= 0.15 for each in errors)
    print(f"\nAt the end: {states}. The true drop less the monitor's reliance is within 0.15")
    print(f"for {near} of {len(errors)} treated classes, and at most {max(errors):.2f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="holds vhr10/ and camvid/, for the odd seeds")
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5], help="100 and 101 are for tuning"
    )
    parser.add_argument("--results", type=Path, default=Path("runs/planted_debiasing.jsonl"))
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    settings = {"seed": options.seeds, "task": NETWORKS, "arm": ARMS}
    cases = [dict(zip(settings, case, strict=True)) for case in product(*settings.values())]
    options.results.parent.mkdir(parents=True, exist_ok=True)
    with (
        ProcessPoolExecutor(options.workers, get_context("spawn")) as pool,
        options.results.open("w", buffering=1) as file,
    ):
        rows = []
        for row in pool.map(partial(run, data=options.data), cases):
            rows.append(row)
            file.write(json.dumps(row) + "\n")
    print(machine())
    report(rows)


if __name__ == "__main__":
    main()
