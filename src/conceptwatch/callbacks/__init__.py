"""Lightning callbacks."""

from .cam import CAMMonitor
from .context_bias import ContextBiasMonitor
from .debiasing import ContextDebiasing
from .faithfulness import FaithfulnessMonitor

__all__ = ["CAMMonitor", "ContextBiasMonitor", "ContextDebiasing", "FaithfulnessMonitor"]
