import torch
from torch import nn

import conceptwatch as cw
from conceptwatch.concepts.atlas import make_atlases
from conceptwatch.concepts.crops import look_alikes
from conceptwatch.concepts.summary import explain_classes
from conceptwatch.relevance.explainer import Explainer, Method
from conceptwatch.sampling.colours import Colours
from tests.networks import Skips, assert_near, conv, stripes
from tests.sampling.samples import sample_of

AS_IT_IS = Colours(torch.zeros(3), torch.ones(3))


def atlas_of(model, images, masks, layer, concepts):
    frozen, sample = sample_of(model, images, masks, 1)
    explainer = Explainer(frozen, layer, Method.of())
    classes, _ = explain_classes(explainer, sample, len(images))
    return make_atlases(explainer, sample, classes, {1: [(layer, c) for c in concepts]}, AS_IT_IS)[
        1
    ]


def test_the_references_are_the_objects_for_which_a_concept_is_most_relevant():
    model, (images, masks) = Skips(classes=1), stripes(9, classes=2)
    model.head.weight.data.abs_()
    result = cw.explain(model, images, masks, "deep")
    shares = cw.functional.relevance_share(result.relevance["deep"])
    concept = int(shares.mean(0).argmax())
    atlas = atlas_of(model, images, masks, "deep", [concept])
    names = [int(name) for _, name in atlas.references["deep", concept]]
    assert names == shares[:, concept].topk(4).indices.tolist()
    assert_near(
        atlas.heatmaps["deep", concept], result.heatmap(int(atlas.name), "deep", concept), 1e-5
    )


def test_a_crop_is_the_receptive_field_of_the_most_relevant_neuron():
    model = nn.Sequential(conv(3, 1, bias=False), nn.ReLU(), conv(1, 1, 1, bias=False))
    model[0].weight.data.fill_(1), model[2].weight.data.fill_(1)
    images, masks = 0.01 * torch.rand(1, 3, 60, 60), torch.ones(1, 60, 60)
    images[0, 0, 10:13, 40:43], images[0, 2, 40:50, 5:15] = 1, 0.5
    # Each predicted pixel starts with its confidence, so the brighter spot has the peak.
    frozen, sample = sample_of(model, images, masks, 1, cw.Segmentation(weights="confidence"))
    explainer = Explainer(frozen, "1", Method.of())
    classes, _ = explain_classes(explainer, sample, 1)
    [(crop, _)] = make_atlases(explainer, sample, classes, {1: [("1", 0)]}, AS_IT_IS)[1].references[
        "1", 0
    ]
    assert crop[0, 75:85, 75:85].min() > 240 and crop[2].max() < 10


def test_concepts_with_nearly_one_heatmap_are_grouped():
    first, second = torch.rand(2, 8, 8)
    maps = {"a": first, "b": second, "c": 3 * first + 0.01 * second, "blank": 0 * first}
    assert look_alikes(maps) == {"c": "a"}
