"""Weights in and out: our own files, and those of other tools."""

from .classes import match_classes
from .exporting import export_weights
from .load import load_weights
from .teachers import load_teacher
from .transfer import adapt
from .weights_file import Weights, save_weights

__all__ = [
    "Weights",
    "adapt",
    "export_weights",
    "load_teacher",
    "load_weights",
    "match_classes",
    "save_weights",
]
