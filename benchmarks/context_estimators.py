"""Table 2 of the L-CRP paper: do context scores follow the measured background sensitivity?

python -m benchmarks.context_estimators --data path/to/vhr10
"""

import argparse
from pathlib import Path

import torch

import conceptwatch as cw
from conceptwatch.functional import background_sensitivity, relevance_share

from .timing import machine
from .trained_cases import LAYERS, crops, network, task_for

CONCEPTS, FEWEST_OBJECTS = 50, 5
ESTIMATORS = {
    "heatmap": "L-CRP",
    "relevance": "latent relevance",
    "activation": "latent activation",
}


def measure(net, chosen, layers) -> tuple[torch.Tensor, dict]:
    """The found objects' labels, and by layer their relevance, perturbed relevance and scores."""
    labels, rows = [], []
    for seed, crop in enumerate(chosen):
        inputs, task = (net, crop.images, crop.targets, layers), task_for(net, crop)
        moved = cw.perturb_backgrounds(*inputs, task=task, seed=seed)
        if [each.label for each in moved.objects] == [crop.label]:
            labels.append(crop.label)
            scores = {k: cw.explain(*inputs, task=task, estimator=k).context for k in ESTIMATORS}
            rows.append({"R": moved.relevance, "perturbed": moved.perturbed} | scores)
    tables = {n: {key: torch.cat([row[key][n] for row in rows]) for key in rows[0]} for n in layers}
    return torch.tensor(labels), tables


def points(labels, table, estimator: str) -> torch.Tensor:
    """2 × points: the context and the sensitivity of each class's top concepts in one layer."""
    parts = []
    for label in (labels.bincount() >= FEWEST_OBJECTS).nonzero()[:, 0]:
        own = {key: values[labels == label] for key, values in table.items()}
        top = relevance_share(own["R"]).nanmean(0).argsort(descending=True)[:CONCEPTS]
        sensitivity = background_sensitivity(own["R"], own["perturbed"], per_concept=True)
        parts.append(torch.stack([own[estimator].nanmean(0), sensitivity])[:, top])
    joined = torch.cat(parts, 1)
    return joined[:, joined.isfinite().all(0)]


def figures(pairs: torch.Tensor) -> torch.Tensor:
    """Correlation, RMSD, and the mean context and sensitivity."""
    distance = (pairs[0] - pairs[1]).square().mean().sqrt()
    return torch.stack([pairs.corrcoef()[0, 1], distance, *pairs.mean(1)])


def row(title: str, values: torch.Tensor) -> str:
    return f"| {title} | {' | '.join(f'{value:.2f}' for value in values)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--objects", type=int, default=10, help="of each class")
    options = parser.parse_args()
    print(machine())
    for name in options.models:
        chosen = crops(options.data, name, options.objects)
        labels, tables = measure(network(options.data, name), chosen, LAYERS[name])
        print(f"\n| {name}, {len(labels)} objects | correlation | RMSD | context | sensitivity |")
        print(f"|{' --- |' * 5}")
        for estimator, title in ESTIMATORS.items():
            found = {k: figures(points(labels, table, estimator)) for k, table in tables.items()}
            print(row(f"**{title}**, the layers' mean", torch.stack([*found.values()]).mean(0)))
            print("\n".join(row(layer, values) for layer, values in found.items()), flush=True)


if __name__ == "__main__":
    main()
