"""Watch which concepts a segmentation or detection model uses while it trains."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import BiasCheckError, NoRuleError, SetupError
from .version import __version__ as __version__

if TYPE_CHECKING:
    from . import cam, functional
    from .auditing import AuditResult, audit
    from .bias import Verdict, flip_concepts, perturb_backgrounds, swap_backgrounds
    from .callbacks import CAMMonitor, ContextBiasMonitor, ContextDebiasing, FaithfulnessMonitor
    from .debiasing import DebiasingTransform
    from .faithfulness import flip_curves
    from .metrics import (
        BackgroundSensitivity,
        CAMIoU,
        ConceptComplexity,
        ConceptFaithfulness,
        ContextReliance,
        ContextScore,
    )
    from .relevance import Explanation, Object, Rule, explain, register_rule
    from .tasks import Detection, Segmentation

__all__ = [
    "AuditResult",
    "BackgroundSensitivity",
    "BiasCheckError",
    "CAMIoU",
    "CAMMonitor",
    "ConceptComplexity",
    "ConceptFaithfulness",
    "ContextBiasMonitor",
    "ContextDebiasing",
    "ContextReliance",
    "ContextScore",
    "DebiasingTransform",
    "Detection",
    "Explanation",
    "FaithfulnessMonitor",
    "NoRuleError",
    "Object",
    "Rule",
    "Segmentation",
    "SetupError",
    "Verdict",
    "audit",
    "cam",
    "explain",
    "flip_concepts",
    "flip_curves",
    "functional",
    "perturb_backgrounds",
    "register_rule",
    "swap_backgrounds",
]

# Each name is imported on first use, so that ``explain`` does not wait for Lightning.
_HOMES = {
    **dict.fromkeys(["CAMMonitor", "ContextBiasMonitor", "FaithfulnessMonitor"], "callbacks"),
    **dict.fromkeys(["CAMIoU", "ConceptComplexity", "ConceptFaithfulness"], "metrics"),
    "ContextDebiasing": "callbacks",
    "DebiasingTransform": "debiasing",
    "flip_curves": "faithfulness",
    **dict.fromkeys(["BackgroundSensitivity", "ContextReliance", "ContextScore"], "metrics"),
    **dict.fromkeys(["Verdict", "swap_backgrounds"], "bias"),
    **dict.fromkeys(["AuditResult", "audit"], "auditing"),
    **dict.fromkeys(["flip_concepts", "perturb_backgrounds"], "bias"),
    **dict.fromkeys(["Detection", "Segmentation"], "tasks"),
    **dict.fromkeys(["Explanation", "Object", "Rule", "explain", "register_rule"], "relevance"),
}


def __getattr__(name: str) -> Any:
    if name in ("cam", "functional"):
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
