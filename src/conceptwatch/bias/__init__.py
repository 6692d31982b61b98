"""Background swaps, and the decision whether a class relies on its context."""

from ..functional.reliance import SwapScores
from .companions import FlipEffect, flip_concepts
from .sensitivity import PerturbedRelevance, perturb_backgrounds
from .swap_scores import swap_backgrounds
from .verdict import Carrier, Verdict

__all__ = [
    "Carrier",
    "FlipEffect",
    "PerturbedRelevance",
    "SwapScores",
    "Verdict",
    "flip_concepts",
    "perturb_backgrounds",
    "swap_backgrounds",
]
