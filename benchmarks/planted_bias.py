"""Are the verdicts right? Small models are trained with planted biases, and the truth is measured.

python -m benchmarks.planted_bias --data path/to/data

Each model goes through a ``fit`` with a ``ContextBiasMonitor`` at its defaults.
"""

import argparse
import json
import logging
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import lightning
import numpy as np
import torch
from PIL import Image

import conceptwatch as cw

from .planted_models import BIASED, seed_of, trained, world_of
from .planted_scenes import COMPANION, CUED, KINDS, loader
from .timing import machine
from .watching import Idle

SOUND, LEARNED = 0.05, 0.3
STATUSES = ("alert", "clean", "undecided", "not testable")
VALIDATION_IMAGES = 1000


class ScalesInItsStep(Idle):
    def validation_step(self, batch):
        self.net(batch[0] / 255)


def verdicts(model, batches, **options) -> list[cw.Verdict]:
    monitor = cw.ContextBiasMonitor(**options)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        lightning.Trainer(
            callbacks=[monitor],
            accelerator="cpu",
            max_epochs=1,
            limit_train_batches=1,
            logger=False,
            default_root_dir=folder,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(ScalesInItsStep(model), batches, batches)
    assert monitor.verdicts, "the measurement was lost"
    return monitor.verdicts


def run(case: dict, data: Path | None, weights: Path, concepts: bool) -> list[dict]:
    """A row for each class of one model."""
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    world, random = world_of(case, data), np.random.default_rng(seed_of(case) + 1)
    model, truths = trained(case, world, weights)
    batches = loader(world.validation(VALIDATION_IMAGES, random), case["task"], batch_size=50)
    found = {case["kind"]: verdicts(model, batches, concepts=concepts)}
    if case["kind"] == "one class":
        grounds = (world.materials.background(n % 4, random, "val") for n in range(100))
        pictures = [Image.fromarray((255 * each.clip(0, 1)).astype(np.uint8)) for each in grounds]
        found["one class, with backgrounds"] = verdicts(
            model, batches, backgrounds=pictures, concepts=concepts
        )
    # Among common cues, only the cued classes are validated as they were trained.
    labels = CUED if case["kind"] == "common cue" else world.classes
    return [
        case | {"row": row, "truth": truths[verdict.label], "verdict": asdict(verdict)}
        for row, own in found.items()
        for verdict in own
        if verdict.label in labels
    ]


def counts(rows: list[dict]) -> str:
    statuses = [row["verdict"]["status"] for row in rows]
    return " / ".join(str(statuses.count(status)) for status in STATUSES)


def report(rows: list[dict]) -> None:
    def line(name, chosen):
        biased = [row for row in chosen if row["truth"]["drop"] >= BIASED]
        sound = [r for r in chosen if max(r["truth"]["drop"], r["truth"]["phantom"]) < SOUND]
        print(f"| {name} | {counts(biased)} | {counts(sound)} |")

    default = [row for row in rows if row["row"] == row["kind"]]
    learned = [row for row in default if row["truth"]["score"] >= LEARNED]
    print(f"Each cell: {' / '.join(STATUSES)}")
    print(f"| classes | true drop ≥ {BIASED} | true drop and phantom < {SOUND} |")
    print("| --- | --- | --- |")
    line("**all learned**", learned)
    for key in ("task", "source", "row"):
        for value in dict.fromkeys(row[key] for row in rows):
            own = [r for r in (rows if key == "row" else learned) if r[key] == value]
            line(value, [row for row in own if row["truth"]["score"] >= LEARNED])
    line(f"not learned: a true score under {LEARNED}", [r for r in default if r not in learned])
    phantoms = [row for row in learned if row["truth"]["phantom"] >= BIASED]
    named = sum(row["verdict"]["has_phantom"] for row in phantoms)
    print(f"\nPhantom alerts: {named} of {len(phantoms)} true phantoms of {BIASED} or more")
    alerts = [r for r in learned if r["verdict"]["status"] == "alert" and r["kind"] == "plain"]
    for has_companion in (True, False):
        own = [r["verdict"] for r in alerts if (r["verdict"]["label"] == 2) == has_companion]
        named = sum(each["leans_on"] == str(COMPANION) for each in own)
        whose = "its class" if has_companion else "other classes"
        print(f"Alerts in plain worlds that name the companion, {whose}: {named} of {len(own)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="holds vhr10/ and camvid/, for the real scenes")
    parser.add_argument("--seeds", type=int, nargs="+", default=[20, 21], help="100 is for tuning")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--weights", type=Path, default=Path("runs/planted"))
    parser.add_argument("--results", type=Path, default=Path("runs/planted_bias.jsonl"))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument(
        "--no-concepts", action="store_true", help="quicker, with the same verdicts"
    )
    options = parser.parse_args()
    settings = {
        "seed": options.seeds,
        "kind": options.kinds,
        "task": ("segmentation", "detection"),
        "source": ("generated", "real") if options.data else ("generated",),
    }
    cases = [dict(zip(settings, case, strict=True)) for case in product(*settings.values())]
    options.results.parent.mkdir(parents=True, exist_ok=True)
    rows = []
    work = partial(
        run, data=options.data, weights=options.weights, concepts=not options.no_concepts
    )
    with (
        ProcessPoolExecutor(options.workers, get_context("spawn")) as pool,
        options.results.open("w", buffering=1) as file,
    ):
        for found in pool.map(work, cases):
            rows += found
            file.writelines(json.dumps(row) + "\n" for row in found)
    print(machine())
    report(rows)


if __name__ == "__main__":
    main()
