"""One rule for each kind of operation. Importing a file here registers its rules."""

from . import elementwise, mixing, normalising, products, routing

__all__ = ["elementwise", "mixing", "normalising", "products", "routing"]
