import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger

import conceptwatch as cw

from .training import (
    FIGURES,
    Module,
    all_monitors,
    assert_same_figures,
    dataset,
    events,
    loader,
    logged,
    trainer_with,
)

LAYER = "net.up.1"


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    module = Module()
    trainer_with(max_epochs=8, limit_val_batches=0).fit(module, loader())
    return module


def test_the_figures_are_those_of_the_functions(trained, tmp_path, capsys):
    board = TensorBoardLogger(tmp_path)
    trainer = trainer_with(cw.FaithfulnessMonitor(layers=LAYER, objects=24), logger=board)
    trainer.validate(trained, loader(), verbose=False)
    curves = cw.flip_curves(trained, *dataset().tensors, LAYER, "epsilon")
    labels = torch.tensor([found.label for found in curves.objects])
    expected = {
        f"complexity/{LAYER}/{key}": value
        for key, value in cw.functional.concept_complexity(
            curves.attribution[LAYER], labels
        ).items()
    }
    for mode in ("flipping", "insertion"):
        figures = cw.functional.concept_faithfulness(getattr(curves, mode)[LAYER], mode=mode)
        expected |= {
            f"faithfulness/{LAYER}/{mode}/{k}": v for k, v in figures.items() if "margin" not in k
        }
    written = events(board.log_dir)
    for name, value in expected.items():
        assert written.Scalars(name)[0].value == pytest.approx(float(value), rel=1e-3)
    assert written.Tags()["images"] == [f"faithfulness/{LAYER}"]
    assert logged(trainer, "faithfulness/")["faithfulness/margin"] > 0.1
    assert f"of {LAYER} faithfully" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("rule", "objects", "finding"),
    [
        ("epsilon", 24, "faithful"),
        ("random", 3, "too few objects to know"),
        ("random", 400, "no better than random"),
    ],
)
def test_it_says_whether_the_ranking_is_faithful(trained, capsys, rule, objects, finding):
    monitor = cw.FaithfulnessMonitor(layers=LAYER, rule=rule, objects=objects)
    trainer_with(monitor).validate(trained, loader(max(8, objects // 3), 32), verbose=False)
    assert monitor.layers[0].finding == finding and finding in capsys.readouterr().out


def test_monitors_that_share_a_sample_give_the_same_figures_as_alone(trained):
    def run(*monitors):
        trainer = trainer_with(*monitors)
        trainer.validate(trained, loader(24), verbose=False)
        return logged(trainer, FIGURES)

    monitors = all_monitors()
    monitors[1] = cw.FaithfulnessMonitor(objects=1, steps=1, objects_per_class=24)
    alone = {name: value for monitor in monitors for name, value in run(monitor).items()}
    assert_same_figures(run(*monitors), alone)
    assert monitors[0].collector is monitors[1].collector is monitors[2].collector


def test_one_monitors_fault_spares_the_other(trained, monkeypatch):
    monkeypatch.setattr("conceptwatch.relevance.replay.Replay.run", lambda *_: 1 / 0)
    trainer = trainer_with(cw.FaithfulnessMonitor(), cw.ContextBiasMonitor())
    with pytest.warns(RuntimeWarning, match="FaithfulnessMonitor lost the figures"):
        trainer.validate(trained, loader(), verbose=False)
    assert logged(trainer) and not logged(trainer, "faithfulness/")
