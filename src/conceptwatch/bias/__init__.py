"""Background swaps, and the decision whether a class relies on its context."""

from ..functional.reliance import SwapScores
from .auditing import AuditResult, audit
from .companions import FlipEffect, flip_concepts
from .sensitivity import PerturbedRelevance, perturb_backgrounds
from .swap_scores import swap_backgrounds
from .verdict import Carrier, Verdict

__all__ = [
    "AuditResult",
    "Carrier",
    "FlipEffect",
    "PerturbedRelevance",
    "SwapScores",
    "Verdict",
    "audit",
    "flip_concepts",
    "perturb_backgrounds",
    "swap_backgrounds",
]
