"""From a file's bytes to a model's pixels. Importing this does not import torch or timm."""

from ...config.settings import MAX_PIXELS
from .augment import Augmenter
from .decoding import decode, read_header
from .picture import BadImage, Header, Payload
from .reader import Reader
from .statistics import Survey, band_statistics, survey

__all__ = [
    "MAX_PIXELS",
    "Augmenter",
    "BadImage",
    "Header",
    "Payload",
    "Reader",
    "Survey",
    "band_statistics",
    "decode",
    "read_header",
    "survey",
]
