"""From a file's bytes to a model's pixels. Importing this does not import torch or timm."""

from ...config.settings import MAX_PIXELS
from .augment import Augmenter
from .decoding import decode, read_header
from .formats import image_suffixes, looks_like_image, missing_decoder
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
    "image_suffixes",
    "looks_like_image",
    "missing_decoder",
    "read_header",
    "survey",
]
