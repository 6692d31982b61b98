"""What all six Metrics do alike: results by class, plots, and refusing the wrong kind of input."""

from functools import partial

import matplotlib
import pytest
import torch
from torchmetrics import MetricCollection

import conceptwatch as cw
from tests.networks import plain, stripes

matplotlib.use("agg")
LABELS = torch.tensor([0, 1, 3] * 4)
CASES = {
    "context": (cw.ContextScore, lambda: (torch.randn(12, 5, 4, 4), torch.rand(12, 4, 4) > 0.5)),
    "each concept": (
        partial(cw.ContextScore, 5),
        lambda: (torch.randn(12, 5, 4, 4), torch.rand(12, 4, 4) > 0.5),
    ),
    "sensitivity": (cw.BackgroundSensitivity, lambda: (torch.randn(12, 5), torch.randn(12, 8, 5))),
    "reliance": (cw.ContextReliance, lambda: torch.rand(2, 12)),
    "faithfulness": (cw.ConceptFaithfulness, lambda: torch.randn(2, 12, 7)),
    "complexity": (partial(cw.ConceptComplexity, 5), lambda: (torch.randn(12, 5),)),
    "camiou": (cw.CAMIoU, lambda: (torch.rand(12, 4, 4), torch.rand(12, 4, 4) > 0.5)),
}


def as_dict(result):
    return result if isinstance(result, dict) else {"": result}


@pytest.mark.parametrize("name", CASES)
def test_a_class_has_the_result_of_its_own_objects_and_an_absent_one_nan(name):
    make, inputs = CASES[name][0], tuple(CASES[name][1]())
    metric = make(num_classes=4, per_class=True)
    for part in (slice(5), slice(5, 12)):
        metric.update(*(each[part] for each in inputs), labels=LABELS[part])
    for label in (0, 1, 3):
        own = label == LABELS
        alone = make(num_classes=4)(*(each[own] for each in inputs), labels=LABELS[own])
        by_class = {key: value[label] for key, value in as_dict(metric.compute()).items()}
        torch.testing.assert_close(by_class, as_dict(alone))
    assert all(value[2].isnan().all() for value in as_dict(metric.compute()).values())
    with pytest.raises(cw.SetupError, match="from 0 to 3"):
        metric.update(*inputs, labels=LABELS + 1)


@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_plots_show_the_result(name, per_class):
    metric = CASES[name][0](num_classes=4, per_class=per_class)
    result = metric(*CASES[name][1](), labels=LABELS)
    figure, axes = metric.plot()
    drawn = axes.images[0].get_array().data if axes.images else axes.lines[0].get_ydata()
    first = next(iter(as_dict(result).values()))
    assert list(drawn.ravel()) == pytest.approx(first.flatten().tolist(), nan_ok=True)
    matplotlib.pyplot.close(figure)


def test_each_class_has_its_own_interval():
    metric, (control, foreign) = (
        cw.ContextReliance(num_classes=4, per_class=True),
        torch.rand(2, 12),
    )
    metric.update(control, foreign, LABELS)
    expected = cw.functional.reliance_interval(control[LABELS == 3], foreign[LABELS == 3])
    torch.testing.assert_close(metric.interval()[3], expected)
    assert metric.interval()[2].isnan().all()


def test_inputs_of_the_wrong_kind_are_refused():
    model, (images, masks) = plain(), stripes()
    explanation, swaps = cw.explain(model, images, masks), cw.swap_backgrounds(model, images, masks)
    curves, logits = cw.flip_curves(model, images, masks, steps=1), model(images)
    mistakes = {
        "result of cw.explain": lambda: cw.ContextScore().update(swaps),
        "background masks": lambda: cw.ContextScore().update(logits),
        "yes/no mask": lambda: cw.ContextScore().update(logits, masks),
        "result of cw.swap_backgrounds": lambda: cw.ContextReliance().update(explanation),
        "one score, or one row": lambda: cw.ContextReliance().update(logits, masks),
        "not FlipCurves": lambda: cw.ConceptFaithfulness().update(curves),
        "Pick one of its layers": lambda: cw.ConceptFaithfulness().update(curves.flipping),
        "not Explanation": lambda: cw.ConceptComplexity(8, 3).update(explanation, masks),
        "must be a tensor": lambda: cw.BackgroundSensitivity().update(explanation, logits),
        "one method's maps": lambda: cw.CAMIoU().update({"score_cam": logits[:, 0]}, masks),
        "needs num_classes": lambda: cw.CAMIoU(per_class=True),
        "needs labels=": lambda: cw.ContextReliance(num_classes=2, per_class=True).update(
            *torch.rand(2, 3)
        ),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(cw.SetupError, match=message):
            mistake()


def test_sums_go_on_growing_in_a_module_of_half_precision():
    metric = torch.nn.ModuleList([cw.ContextReliance()]).to(torch.bfloat16)[0]
    for _ in range(600):
        metric.update(*torch.tensor([[1.0], [0.25]], dtype=torch.bfloat16))
    assert metric.compute() == 0.75 and metric.interval()[0] > 0.7


def test_a_collection_keeps_layers_apart_after_a_first_batch_with_no_objects():
    model, (images, masks), layers = plain(), stripes(), ["0", "2", "4"]
    metrics = MetricCollection({layer: cw.ContextScore(layer=layer) for layer in layers})
    metrics.update(cw.explain(model, images, 255 + 0 * masks, layers))
    metrics.update(result := cw.explain(model, images, masks, layers))
    assert metrics.compute() == {layer: cw.ContextScore(layer=layer)(result) for layer in layers}
