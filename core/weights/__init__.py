"""Weights in and out: our own files, and those of other tools."""

from .load import load_weights
from .native import Weights, save_weights
from .transfer import adapt

__all__ = ["Weights", "adapt", "load_weights", "save_weights"]
