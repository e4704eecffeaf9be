"""The package's version, and the torch releases it supports."""

__version__ = "0.1.0"

OLDEST_TORCH = (2, 10)
NEWEST_TORCH = (2, 16)
