"""Choosing, masking and drawing a few images."""

from __future__ import annotations

import contextlib

import numpy as np
from PIL.Image import Image
from torch import Tensor

from ...util.config.spec import ModelSpec
from ...util.data.collate import EvaluationCollater
from ...util.data.images import BadImage, Reader, read_header
from ...util.data.sources import Samples
from ...util.report.pictures import reconstruction_picture
from ..models.segments import Batch


def evenly_spaced(total: int, count: int) -> np.ndarray:
    """Indices from end to end, so that a sorted folder shows more than its first class."""
    return np.linspace(0, total - 1, min(count, total)).round().astype(int)


def spread(samples: Samples, count: int) -> Samples:
    return samples.subset(evenly_spaced(len(samples), count))


def are_8_bit(samples: Samples, max_pixels: int) -> bool:
    """Whether all the readable images are. A picture shows those without stretching contrast."""
    for index in range(len(samples)):
        with contextlib.suppress(BadImage, OSError):
            if read_header(samples.read(index), max_pixels).dtype != np.uint8:
                return False
    return True


def masked_batch(samples: Samples, reader: Reader, seed: int) -> Batch:
    """The readable images, with the masks that a `Runner` of the same seed gives them."""
    batch = EvaluationCollater(samples, reader, seed)(range(len(samples)))
    return {name: values[batch["sample"] >= 0] for name, values in batch.items()}


def draw(spec: ModelSpec, batch: Batch, predicted: Tensor | np.ndarray) -> Image:
    images, order = batch["images"].numpy(), batch["order"].numpy()
    return reconstruction_picture(spec, images, order, np.asarray(predicted))
