"""Kernels in C for AMD's Zen processors, built on the machine that runs them."""

from .layers import install
from .library import obstacle, suits_processor

__all__ = ["install", "obstacle", "suits_processor"]
