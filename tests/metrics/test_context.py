import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MetricCollection

import conceptwatch as cw
from tests.networks import conv, stripes


@pytest.fixture
def maps():
    attributions = torch.randn(7, 3, 4, 4)
    attributions[2] = 0
    return attributions, torch.rand(7, 4, 4) > 0.5


def test_batches_in_a_collection_give_what_the_function_gives_for_all(maps):
    metrics = MetricCollection({"mean": cw.ContextScore(), "each": cw.ContextScore(3)})
    for batch in DataLoader(TensorDataset(*maps), batch_size=3):
        metrics(*batch)
    result = metrics.compute()
    torch.testing.assert_close(result["mean"], cw.functional.context_score(*maps))
    torch.testing.assert_close(result["each"], cw.functional.context_score(*maps, per_concept=True))


def test_through_self_log(maps):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.metric = cw.ContextScore()

        def validation_step(self, batch):
            self.metric.update(*batch)
            self.log("context", self.metric)

    trainer = lightning.Trainer(logger=False, enable_progress_bar=False)
    [logged] = trainer.validate(Module(), DataLoader(TensorDataset(*maps), batch_size=3))
    assert logged["context"] == pytest.approx(cw.functional.context_score(*maps).item())


def test_nothing_positive_is_nan_and_not_zero():
    metric = cw.ContextScore()
    metric.update(torch.zeros(1, 2, 2), torch.ones(1, 2, 2))
    assert metric.compute().isnan()


def test_the_wrong_number_of_concepts(maps):
    with pytest.raises(cw.SetupError, match="has 3 concepts"):
        cw.ContextScore(5).update(*maps)


def test_an_explanation_gives_the_score_of_each_layers_whole_heatmap():
    model = nn.Sequential(conv(3, 6, bias=False), nn.ReLU(), conv(6, 5, bias=False), nn.ReLU())
    model.append(conv(5, 3, bias=False))
    images, masks = stripes(3)
    masks[:, :3] = 255
    result = cw.explain(model, images, masks, ["0", "2"])
    background = torch.stack([each.background for each in result.objects])
    ignored = (masks == 255)[:1].expand_as(background)
    assert torch.equal(background[0], (masks[0] != result.objects[0].label) & ~ignored[0])
    heatmaps = torch.stack([result.heatmap(i, "2") for i in range(len(background))])
    of_maps = cw.ContextScore()(heatmaps, background, ignored)
    # Concepts weigh by all their relevance, and heatmaps by what is not on ignored pixels.
    assert float(cw.ContextScore(layer="2")(result)) == pytest.approx(float(of_maps), abs=0.005)
    both = [float(cw.ContextScore(layer=layer)(result)) for layer in result.layers]
    assert float(cw.ContextScore()(result)) == pytest.approx(sum(both) / 2)
    torch.testing.assert_close(
        cw.ContextScore(5, layer="2")(result), result.context["2"].nanmean(0)
    )
    with pytest.raises(cw.SetupError, match=r"layer=: \['0', '2'\]"):
        cw.ContextScore(5).update(result)
