"""Choosing, masking and drawing a few images."""

from __future__ import annotations

import numpy as np
from PIL.Image import Image
from torch import Tensor

from ..util.config.spec import ModelSpec
from ..util.data.collate import EvaluationCollater
from ..util.data.images import Reader
from ..util.data.sources import Samples
from ..util.report.pictures import reconstruction_picture
from .models.segments import Batch


def spread(samples: Samples, count: int) -> Samples:
    """Evenly spaced images, so that a sorted folder shows more than its first class."""
    places = np.linspace(0, len(samples) - 1, min(count, len(samples)))
    return samples.subset(places.round().astype(int))


def masked_batch(samples: Samples, reader: Reader, seed: int) -> Batch:
    """The readable images, with the masks that a `Runner` of the same seed gives them."""
    batch = EvaluationCollater(samples, reader, seed)(range(len(samples)))
    return {name: values[batch["sample"] >= 0] for name, values in batch.items()}


def draw(spec: ModelSpec, batch: Batch, predicted: Tensor | np.ndarray) -> Image:
    images, order = batch["images"].numpy(), batch["order"].numpy()
    return reconstruction_picture(spec, images, order, np.asarray(predicted))
