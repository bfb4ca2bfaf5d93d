"""A drop-in for `accelerate launch`. Every rank's stub imports this file: keep it light."""

__version__ = "0.1.0"
