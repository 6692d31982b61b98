"""Changes training batches, so that a class no longer needs its surroundings."""

from .transform import DebiasingTransform

__all__ = ["DebiasingTransform"]
