"""Chooses the validation images that a measurement uses, and keeps them until it ends."""

from .sample import ObjectId, Sample, by_image

__all__ = ["ObjectId", "Sample", "by_image"]
