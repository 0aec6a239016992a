"""Float32 training kernels in C for AMD's Zen 3, built on the machine that runs them."""

from .layers import install
from .library import obstacle, suits_processor

__all__ = ["install", "obstacle", "suits_processor"]
