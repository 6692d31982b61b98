"""Tiny models of today's libraries, each in a module and with batches as its users have them."""

from . import huggingface, others, yolo

SETUPS = yolo.SETUPS | huggingface.SETUPS | others.SETUPS
