"""Choosing, masking and drawing a few images."""

from __future__ import annotations

import contextlib

import numpy as np
import torch
from PIL.Image import Image

from ...util.data.batches.collate import EvaluationCollater
from ...util.data.codecs.decoding import read_header
from ...util.data.codecs.picture import BadImage
from ...util.data.images.reader import Reader
from ...util.data.samples import Samples
from ...util.report.pictures import reconstruction_picture
from ..models.vit.mae import MaskedAutoencoder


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


def draw(network: MaskedAutoencoder, samples: Samples, reader: Reader) -> Image | None:
    """The readable images, rebuilt on the host."""
    program = network.predictions()
    batch = EvaluationCollater(samples, reader, program.fields)(range(len(samples)))
    batch = {name: values[batch["sample"] >= 0] for name, values in batch.items()}
    if not len(batch["images"]):
        return None
    with torch.no_grad():
        arrays = [x.numpy() for x in (batch["images"], batch["order"], program(batch))]
    return reconstruction_picture(network.spec, *arrays)
