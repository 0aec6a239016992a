"""Weights that are only run. Prediction, scoring and every feature pass go through here."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator

import numpy as np
from torch import Tensor

from ...util.config.request import Request
from ...util.data.images.reader import Reader
from ...util.data.samples import Samples
from ...util.process.ranks import Ranks
from ..backends.inference import inference_backend
from ..evaluation.runner import Rows, Runner
from ..models import build
from ..models.backbone import Backbone
from ..models.program import Batch, Program, Segment
from ..weights import Weights
from .extraction import Extractor


def in_fastest_precision(request: Request) -> Request:
    """16 bits where the device is faster so, unless a flag says otherwise."""
    return request.changed(half=True) if request.settings.half is None else request


class FrozenModel:
    def __init__(
        self, request: Request, ranks: Ranks, weights: Weights, whole_pod: bool = False
    ) -> None:
        self.weights, self.reader = weights, Reader.of(weights.spec.preprocessing, request.settings)
        self.backend = inference_backend(request, weights.spec, ranks, whole_pod)

    def network(self) -> Backbone:
        """A new one, since a backend moves, halves and marks the network that it runs."""
        return build(self.weights.spec, self.weights.tensors)

    @contextlib.contextmanager
    def running(self, program: Program, images: int = 0, seed: int = 0) -> Iterator[Runner]:
        """`images` is the size of the whole job."""
        with self.backend.in_use():
            runner = Runner(self.backend, program, self.reader, seed)
            runner.expect(images)
            yield runner

    @functools.cached_property
    def extractor(self) -> Extractor:
        """Features through the store. Call it while the backend is in use."""
        return Extractor(self.backend, self.weights.spec, self.weights.tensors, self.reader)

    def compile_features(self) -> None:
        with self.backend.in_use():
            self.extractor.runner.compile()

    def logits(self, samples: Samples) -> np.ndarray:
        """For a regression, values in the labels' units."""
        return self.weights.spec.in_label_units(self._outputs(self.network().logits(), samples))

    def features(self, samples: Samples) -> np.ndarray:
        """Past the store."""
        return self._outputs(self.network().features(), samples)

    def described(self, samples: Samples) -> tuple[np.ndarray, np.ndarray]:
        """As `logits`, and each image's descriptor."""
        network = self.network().describing()
        outputs = self._outputs(network.logits_and(network.descriptor), samples)
        logits, descriptors = np.split(outputs, [len(network.spec.classes)], axis=1)
        return network.spec.in_label_units(logits), descriptors

    def bank_tokens(self, samples: Samples) -> np.ndarray:
        network: Any = self.network()
        spec = network.spec

        def tokens(images: Tensor, _: Batch) -> Tensor:
            return network.bank_tokens(images).flatten(1)

        program = Program(network, [Segment("head", tokens, [""], ["images"])])
        shape = len(spec.vit.bank_blocks), spec.patches, spec.vit.embed_dim
        return self._outputs(program, samples, Runner.gather).reshape(-1, *shape)

    def _outputs(
        self, program: Program, samples: Samples, run: Callable[..., Rows] = Runner.collect
    ) -> np.ndarray:
        """On every rank, a row for every image: of NaN if the image could not be read."""
        with self.running(program, len(samples)) as runner:
            rows = run(runner, samples, self.weights.tensors)
        outputs = np.full((len(samples), rows.outputs.shape[1]), np.nan, np.float32)
        outputs[rows.indices] = rows.outputs
        return outputs
