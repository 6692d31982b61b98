"""The package's version, which its files also name."""

__version__ = "0.3.0"
