"""Table 2 of the L-CRP paper: do context scores follow the measured background sensitivity?

python -m benchmarks.context_estimators --data path/to/vhr10
"""

import argparse
from functools import partial
from pathlib import Path

import torch

import conceptwatch as cw
from conceptwatch.functional import background_sensitivity, relevance_share

from .timing import machine
from .trained_cases import LAYERS, crops, network, task_for

CONCEPTS, FEWEST_OBJECTS, SIGNED_CONCEPTS = 50, 5, 10
ESTIMATORS = {
    "heatmap": "L-CRP",
    "relevance": "latent relevance",
    "activation": "latent activation",
}


def measure(net, chosen, layers, rule, estimators, top) -> tuple[torch.Tensor, dict]:
    """The found objects' labels, and by layer their relevance, perturbed relevance and scores."""
    labels, rows = [], []
    for seed, crop in enumerate(chosen):
        inputs, task = (net, crop.images, crop.targets, layers, rule), task_for(net, crop)
        moved = cw.perturb_backgrounds(*inputs, task=task, seed=seed)
        if [each.label for each in moved.objects] == [crop.label]:
            labels.append(crop.label)
            explain = partial(cw.explain, *inputs, task=task, signed_concepts=top)
            scores = {name: explain(estimator=name).context for name in estimators}
            for layer, relevance in moved.relevance.items() if top else ():
                others = relevance.argsort(dim=1, descending=True, stable=True)[:, top:]
                scores["heatmap"][layer].scatter_(1, others, torch.nan)
            rows.append({"R": moved.relevance, "perturbed": moved.perturbed} | scores)
    tables = {n: {key: torch.cat([row[key][n] for row in rows]) for key in rows[0]} for n in layers}
    return torch.tensor(labels), tables


def points(labels, table, estimator: str, as_shares: bool = False) -> torch.Tensor:
    """2 × points: the context and the sensitivity of each class's top concepts in one layer."""
    parts = []
    for label in (labels.bincount() >= FEWEST_OBJECTS).nonzero()[:, 0]:
        own = {key: values[labels == label] for key, values in table.items()}
        top = relevance_share(own["R"]).nanmean(0).argsort(descending=True)[:CONCEPTS]
        pair = [own["R"], own["perturbed"]]
        pair = [relevance_share(each).nan_to_num() for each in pair] if as_shares else pair
        sensitivity = background_sensitivity(*pair, per_concept=True)
        parts.append(torch.stack([own[estimator].nanmean(0), sensitivity])[:, top])
    joined = torch.cat(parts, 1)
    return joined[:, joined.isfinite().all(0)]


def figures(pairs: torch.Tensor) -> torch.Tensor:
    """Correlation, RMSD, and the mean context and sensitivity."""
    distance = (pairs[0] - pairs[1]).square().mean().sqrt()
    return torch.stack([pairs.corrcoef()[0, 1], distance, *pairs.mean(1)])


def print_rows(title: str, labels, tables, estimator: str) -> None:
    """The means over the layers, and each layer's correlation."""
    for as_shares in (False, True):
        found = torch.stack(
            [figures(points(labels, t, estimator, as_shares)) for t in tables.values()]
        )
        means, layers = ([f"{v:.2f}" for v in each] for each in (found.mean(0), found[:, 0]))
        name = title + ", sensitivity of the shares" * as_shares
        print(f"| {name} | {' | '.join(means)} | {' '.join(layers)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--objects", type=int, default=10, help="of each class")
    parser.add_argument("--sums", action="store_true", help="compare the two rules for sums")
    options = parser.parse_args()
    print(f"{machine()}\n\n| | correlation | RMSD | context | sensitivity | correlation by layer |")
    for name in options.models:
        given = network(options.data, name), crops(options.data, name, options.objects)
        if options.sums:
            # The Norm rule costs a pass a concept, so both are held to each object's top few.
            for rule in (cw.Rule(sums="same"), cw.Rule(sums="norm")):
                found = measure(*given, LAYERS[name][1::3], rule, ["heatmap"], SIGNED_CONCEPTS)
                print_rows(f"{name}, sums={rule.sums}", *found, "heatmap")
            continue
        labels, tables = measure(*given, LAYERS[name], None, ESTIMATORS, None)
        for estimator, title in ESTIMATORS.items():
            print_rows(f"{name}, {len(labels)} objects, {title}", labels, tables, estimator)


if __name__ == "__main__":
    main()
