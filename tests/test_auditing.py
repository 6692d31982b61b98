"""``audit`` and ``swap_backgrounds``: the bias test with no Trainer."""

import json
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import conceptwatch as cw
from tests.bias.worlds import (
    BOAT,
    CAR,
    NAMES,
    Additive,
    Detector,
    Segmenter,
    Watched,
    batches,
    boxed,
    scenes,
)
from tests.callbacks.training import trainer_with
from tests.networks import Lambda, conv


@pytest.mark.parametrize("kind", [Additive, Detector])
def test_audit_equals_the_monitor(kind, tmp_path):
    module, data = Watched(kind(1)), batches(boxed(scenes()) if kind is Detector else scenes())
    options = {"layers": "concepts", "seed": 3, "max_swaps": 40}
    monitor, calls = cw.ContextBiasMonitor(NAMES, **options), []
    trainer_with(monitor).validate(module, data, verbose=False)
    for model in (module, module.net):
        result = cw.audit(model, iter(data), class_names=NAMES, on_alert=calls.append, **options)
        assert repr((result.verdicts, result.classes)) == repr((monitor.verdicts, monitor.classes))
    assert [alert.name for alert in result.alerts] == ["boat"] and calls == 2 * result.alerts
    result.save(tmp_path / "new" / "report.json")
    saved = json.loads((tmp_path / "new" / "report.json").read_text())
    assert saved["classes"] == json.loads(Path(monitor.report_path).read_text())["classes"]


def test_audit_leaves_the_model_and_the_random_state_and_can_fail_a_release():
    model, state = Segmenter(0.7).train(), torch.get_rng_state()
    with pytest.raises(cw.BiasCheckError, match="boat loses 70%"):
        cw.audit(model, batches(scenes()), NAMES, fail_on_alert=True)
    assert model.training and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_audit_gives_the_images_the_models_precision(dtype):
    [alert] = cw.audit(Segmenter(0.7).to(dtype), batches(scenes())).alerts
    assert alert.reliance == pytest.approx(0.7, abs=0.02)


def test_a_missing_rule_costs_only_the_concepts():
    result = cw.audit(Lambda(lambda x, net: net(x).atan().tan(), Segmenter()), batches(scenes()))
    assert len(result.alerts) == 1 and not result.classes
    assert any("No relevance rule for the operation 'tan'" in note for note in result.notes)


@pytest.mark.parametrize("kind", [Segmenter, Detector])
def test_swap_backgrounds_gives_the_built_in_scores(kind):
    images, targets = next(iter(batches(boxed(scenes()) if kind is Detector else scenes())))
    scores = cw.swap_backgrounds(kind(0.6), images, targets)
    assert scores.images.tolist() == [*range(8)] and scores.labels.tolist() == [BOAT, CAR] * 4
    for actual, expected in ((scores.control, [0.9] * 2), (scores.foreign, [0.36, 0.9])):
        assert actual.tolist() == pytest.approx(4 * expected, abs=0.01)
    metric = cw.ContextReliance(num_classes=4, per_class=True)
    metric.update(scores)
    expected = torch.tensor([torch.nan, 0.6, 0, torch.nan])
    torch.testing.assert_close(metric.compute(), expected, atol=0.01, rtol=0, equal_nan=True)


def test_a_batch_without_donors_gives_no_swaps_and_no_figure():
    images, masks = map(torch.stack, zip(*scenes(8)[::2], strict=True))
    scores = cw.swap_backgrounds(Segmenter(), images, masks)
    assert not len(scores.labels) and cw.ContextReliance()(scores).isnan()


class Writes(TorchDispatchMode):
    """Counts the elements that operations write."""

    written = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if not operation.is_view:
            self.written += sum(t.numel() for t in tree_leaves(result) if torch.is_tensor(t))
        return result


def test_the_work_on_a_crowd_is_not_boxes_times_pixels():
    def written(count):
        corners = torch.cartesian_prod(*[12.0 * torch.arange(20)] * 2)[:count].repeat(1, 2)
        corners[:, 2:] += 8
        labels = [1 + number % 2 + 0 * torch.arange(count) for number in range(20)]
        targets = [{"boxes": corners, "labels": own} for own in labels]

        def detect(images, net):
            scores = net(images).mean((1, 2, 3)).sigmoid()
            found = {"boxes": corners.repeat(2, 1), "labels": torch.cat(labels[:2])}
            return [found | {"scores": score.repeat(2 * count)} for score in scores]

        model, data = Lambda(detect, conv(1, 1, 1)), [(torch.rand(20, 1, 256, 256), targets)]
        with Writes() as counter:
            result = cw.audit(model, data, max_swaps=20, objects_per_class=2)
        assert [each.status for each in result.verdicts] == ["clean"] * 2 and result.classes
        return counter.written

    assert written(400) < 1.5 * written(4)


@pytest.mark.parametrize(
    ("images", "boxes", "message"),
    [
        (torch.zeros(1).expand(1, 3, 8192, 8192), 1, "limit is 134,217,728 values"),
        (torch.zeros(1, 3, 8, 8), 10_001, "10,001 boxes, and the limit is 10,000"),
    ],
)
def test_input_past_a_limit_is_refused(images, boxes, message):
    target = {"boxes": torch.tensor([[0, 0, 4, 4]] * boxes), "labels": torch.ones(boxes)}
    nothing = {"boxes": torch.zeros(0, 4), "scores": torch.zeros(0), "labels": torch.zeros(0)}
    with pytest.raises(cw.SetupError, match=message):
        cw.audit(Lambda(lambda _: [nothing]), [(images, [target])], concepts=False)
