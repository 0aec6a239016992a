"""A network's outputs for a set of images, as one array on every rank."""

from __future__ import annotations

import functools

import numpy as np

from ...util.config.request import Request
from ...util.data.images import Reader
from ...util.data.sources import Samples
from ...util.process.ranks import Ranks
from ..evaluation.runner import Rows, Runner
from ..features.extraction import Extractor
from ..models import build
from ..models.program import Program
from ..weights import Weights
from .placement import inference_backend


def in_fastest_precision(request: Request) -> Request:
    """16 bits where the device is faster so, unless a flag says otherwise."""
    return request.changed(half=True) if request.settings.half is None else request


class Outputs:
    """Each array has a row for every image, of NaN if the image could not be read."""

    def __init__(self, request: Request, ranks: Ranks, weights: Weights) -> None:
        s, self.weights = request.settings, weights
        self.backend = inference_backend(request, weights.spec, ranks, whole_pod=True)
        pixel_type = s.pixel_type or "uint8"
        self.reader = Reader(weights.spec.preprocessing, pixel_type, s.max_pixels, s.fast_decode)

    @functools.cached_property
    def extractor(self) -> Extractor:
        return Extractor(self.backend, self.weights.spec, self.weights.tensors, self.reader)

    def logits(self, samples: Samples) -> np.ndarray:
        """For a regression, values in the labels' units."""
        program = build(self.weights.spec, self.weights.tensors).logits()
        return self.weights.spec.in_label_units(self._run(program, samples))

    def descriptors(self, samples: Samples) -> np.ndarray:
        network = build(self.weights.spec, self.weights.tensors).describing()
        outputs = self._run(network.logits_and(network.descriptor), samples)
        return outputs[:, len(network.spec.classes) :]

    def _run(self, program: Program, samples: Samples) -> np.ndarray:
        with self.backend.in_use():
            runner = Runner(self.backend, program, self.reader)
            runner.expect(len(samples))
            return _by_image(runner.collect(samples, self.weights.tensors), len(samples))


def _by_image(rows: Rows, count: int) -> np.ndarray:
    outputs = np.full((count, rows.outputs.shape[1]), np.nan, np.float32)
    outputs[rows.indices] = rows.outputs
    return outputs
