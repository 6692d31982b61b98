"""Table 1 of the L-CRP paper: faithfulness and complexity under seven rankings.

python -m benchmarks.faithfulness_table --data path/to/vhr10
"""

import argparse
from pathlib import Path
from typing import get_args

import torch

import conceptwatch as cw
from conceptwatch.faithfulness.rankings import Ranking
from conceptwatch.functional.faithfulness import curve_area

from .timing import machine
from .trained_cases import LAYERS, crops, network, task_for

COLUMNS = ("flipping", "insertion", "flipping less ε's", "variation, %", "concepts for 80 %, in %")


def measure(net, chosen, layers, ranking, steps) -> tuple[torch.Tensor, torch.Tensor]:
    """objects × 2 areas, and the two figures of complexity. All are means over the layers."""
    results = [
        cw.flip_curves(net, c.images, c.targets, layers, ranking, task=task, steps=steps, seed=n)
        for n, (c, task) in enumerate(chosen)
    ]
    labels = torch.tensor([each.label for result in results for each in result.objects])
    areas, complexity = [], []
    for layer in layers:

        def table(field, layer=layer):
            return torch.cat([getattr(result, field)[layer] for result in results])

        areas.append(torch.stack([curve_area(table(mode), mode) for mode in COLUMNS[:2]], 1))
        found = cw.functional.concept_complexity(table("attribution"), labels)
        complexity.append(100 * torch.stack([*found.values()]))
    return torch.stack(areas).mean(0), torch.stack(complexity).mean(0)


def with_error(values: torch.Tensor) -> str:
    return f"{values.mean():.2f} ± {values.std() / len(values) ** 0.5:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--objects", type=int, default=3, help="of each class")
    parser.add_argument("--steps", type=int, default=8)
    options = parser.parse_args()
    print(machine())
    for name in options.models:
        net = network(options.data, name)
        chosen = [(c, task_for(net, c)) for c in crops(options.data, name, options.objects)]
        found = {k: measure(net, chosen, LAYERS[name], k, options.steps) for k in get_args(Ranking)}
        epsilon = found["epsilon"][0][:, 0]
        print(f"\n| {name}, {len(epsilon)} objects | {' | '.join(COLUMNS)} |\n|{' --- |' * 6}")
        for ranking, (areas, (variation, share)) in found.items():
            cells = " | ".join(map(with_error, [*areas.T, areas[:, 0] - epsilon]))
            print(f"| {ranking} | {cells} | {variation:.2f} | {share:.0f} |", flush=True)


if __name__ == "__main__":
    main()
