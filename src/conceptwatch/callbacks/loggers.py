"""Sends a measurement to each logger. No logger's fault ends the run or costs another its copy."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from ..bias.report import unused_path
from ..board.page import Page
from ..board.record import Moment
from ..board.summaries import Summaries, write_layout
from .background import in_background
from .console import guard
from .trainer import is_a, logger_step, moment_of

# MLflow takes names of 250 characters, and both trackers make longer file names of them.
_LONGEST_KEY = 160


def file_safe(tag: str, also_safe: str = "") -> str:
    """Both trackers make file names of their keys. Different tags stay different."""
    like_an_escape = r"-(?=[0-9a-f]+[^A-Za-z0-9_/. ])"
    unsafe = rf"[^A-Za-z0-9_/.{also_safe}]|(?<=/)\.|\.$|{like_an_escape}"
    key = re.sub(unsafe, lambda found: f"-{ord(found[0]):x}-", tag)
    if len(key) <= _LONGEST_KEY:
        return key
    return key[: _LONGEST_KEY - 16] + hashlib.blake2b(key.encode(), digest_size=8).hexdigest()


def log_summaries(trainer: Trainer, owner: str, key: str, summaries: Summaries, page: Page) -> None:
    """``key`` is the callback's name in event files. A test has tags of its own.

    The scalars go at once. The rest is drawn and written while training goes on.
    """
    if not trainer.is_global_zero:
        return
    prefix = "test/" if trainer.state.fn == "test" else ""
    moment, step, loggers = moment_of(trainer), logger_step(trainer), list(trainer.loggers)
    scalars = {prefix + name: float(value) for name, value in summaries.scalars.items()}
    for logger in loggers:
        with guard(trainer, f"{owner} could not write its scalars to the {type(logger).__name__}"):
            _log_scalars(logger, scalars, moment, step)

    def write() -> None:
        is_first = not page
        with guard(trainer, f"{owner} could not draw all its pictures"):
            summaries.draw()
        page.add(key, moment, summaries.blobs)
        for logger in loggers:
            with guard(
                trainer, f"{owner} could not write its pictures to the {type(logger).__name__}"
            ):
                if is_a(logger, "TensorBoardLogger"):
                    writer = logger.experiment  # type: ignore[attr-defined]
                    if is_first:
                        write_layout(writer)
                    summaries.write(writer, key, moment, step, prefix)
                for name, picture in summaries.pictures.items():
                    _log_picture(logger, file_safe(f"pictures/{prefix}{name}"), picture, step)

    in_background(write)


def _log_scalars(logger: Any, scalars: Mapping[str, float], moment: Moment, step: int) -> None:
    if is_a(logger, "MLFlowLogger"):
        # Its logger would drop all other characters, and so merge or refuse class names.
        scalars = {file_safe(name, also_safe=r" \-"): value for name, value in scalars.items()}
    logger.log_metrics({**scalars, "epoch": moment.epoch}, step)
    logger.save()


def _log_picture(logger: Any, key: str, picture: Any, step: int) -> None:
    if is_a(logger, "WandbLogger"):
        logger.log_image(key, [picture], step, file_type=["jpg"])
    elif is_a(logger, "MLFlowLogger"):
        logger.experiment.log_image(logger.run_id, picture, key=key, step=step, synchronous=True)


def new_report_path(trainer: Trainer) -> str:
    moment = moment_of(trainer)
    return unused_path(_report_folder(trainer), f"bias-{moment.stage}-step-{moment.step}")


def _report_folder(trainer: Trainer) -> str:
    """In the run's own folder, where Lightning would put its checkpoints. For rank 0 only."""
    logger: Any = trainer.logger
    if logger is None:
        folder = trainer.default_root_dir
    elif is_a(logger, "TensorBoardLogger", "CSVLogger"):
        folder = logger.log_dir
    else:
        logger.experiment  # noqa: B018 - a tracker has no version until its run has begun
        parts = (str(part) for part in (logger.name, logger.version) if part not in (None, ""))
        folder = os.path.join(logger.save_dir or trainer.default_root_dir, *parts)
    return f"{folder}/conceptwatch"


def upload_report(trainer: Trainer, path: str) -> None:
    """A tracker's run may lie on a server."""
    logger: Any
    for logger in trainer.loggers:
        if is_a(logger, "MLFlowLogger"):
            logger.experiment.log_artifact(logger.run_id, path, "conceptwatch")
        elif is_a(logger, "WandbLogger"):
            logger.experiment.save(path, os.path.dirname(os.path.dirname(path)), policy="now")
