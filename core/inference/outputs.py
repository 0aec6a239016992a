"""A network's outputs for a set of images, as one array on every rank."""

from __future__ import annotations

import time

import numpy as np

from ...util.config.request import Request
from ...util.data.images import Reader
from ...util.data.sources import Samples
from ...util.process.ranks import Ranks
from ..evaluation.feature_cache import FeatureCache
from ..evaluation.runner import Rows, Runner
from ..models import build
from ..weights import Weights
from .placement import inference_backend

_IMAGES_TO_TIME = 8


class Outputs:
    """Each array has a row for every image, of NaN if the image could not be read."""

    def __init__(self, request: Request, ranks: Ranks, weights: Weights) -> None:
        s, self.weights = request.settings, weights
        self.backend = inference_backend(request, weights.spec, ranks)
        pixel_type = s.pixel_type or "uint8"
        self.reader = Reader(weights.spec.preprocessing, pixel_type, s.max_pixels, s.fast_decode)
        self.network = build(weights.spec, weights.tensors)

    def logits(self, samples: Samples) -> np.ndarray:
        """For a regression, values in the labels' units."""
        with self.backend.in_use():
            runner = Runner(self.backend, self.network.logits(), self.reader)
            rows = runner.collect(samples, self.weights.tensors)
        return self.weights.spec.in_label_units(_by_image(rows, len(samples)))

    def features(self, samples: Samples) -> np.ndarray:
        """What the head reads, through the cache that a solved probe fills."""
        with self.backend.in_use():
            runner = Runner(self.backend, self.network.features(), self.reader)
            return _by_image(FeatureCache(runner, self.weights.tensors)(samples), len(samples))

    def seconds_an_image(self, samples: Samples) -> float:
        """Timed on a second pass, since the first may compile."""
        with self.backend.in_use():
            runner = Runner(self.backend, self.network.features(), self.reader)
            on_cpu = self.backend.plan.settings.device == "cpu"
            each = _IMAGES_TO_TIME if on_cpu else 4 * runner.evaluator.rows
            count = each * self.backend.ranks.size
            for images in (1, min(count, len(samples))):
                began = time.monotonic()
                runner.gather(samples.subset(range(images)), self.weights.tensors)
        return (time.monotonic() - began) / images


def _by_image(rows: Rows, count: int) -> np.ndarray:
    outputs = np.full((count, rows.outputs.shape[1]), np.nan, np.float32)
    outputs[rows.indices] = rows.outputs
    return outputs
