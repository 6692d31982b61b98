import torch

import conceptwatch as cw
from conceptwatch.concepts.atlas import make_atlases
from conceptwatch.concepts.summary import explain_classes
from conceptwatch.relevance.explainer import Explainer, Method
from tests.networks import Skips, assert_near, stripes
from tests.sampling.samples import sample_of


def test_the_references_are_the_objects_for_which_a_concept_is_most_relevant():
    model, (images, masks) = Skips(classes=1), stripes(9, classes=2)
    model.head.weight.data.abs_()
    frozen, sample = sample_of(model, images, masks, 1)
    explainer = Explainer(frozen, "deep", Method.of())
    classes, _ = explain_classes(explainer, sample, 9)
    result = cw.explain(model, images, masks, "deep")
    shares = cw.functional.relevance_share(result.relevance["deep"])
    concept = int(shares.mean(0).argmax())
    as_they_are = [lambda *given: given[-1]] * 2
    atlases = make_atlases(explainer, sample, classes, {1: [("deep", concept)]}, *as_they_are)
    expected = [result.heatmap(i, "deep", concept) for i in shares[:, concept].topk(4).indices]
    assert_near(torch.stack(atlases[1].references["deep", concept]), torch.stack(expected), 1e-5)
