"""Float32 training kernels in C for AMD's Zen 3, built on the machine that runs them."""

from .functions import ZenKernels
from .library import obstacle, suits_processor

__all__ = ["ZenKernels", "obstacle", "suits_processor"]
