"""Random images, for testing a set-up without a data set."""

from __future__ import annotations

import numpy as np

from ..config.spec import ModelSpec
from .batches.sampler import Stream, generator
from .codecs.picture import Payload
from .dataset import DataSet
from .samples import Samples
from .strings import Names


class _Generated(Samples):
    decoded = True

    def __init__(self, spec: ModelSpec, count: int, split: int) -> None:
        names = Names.of(f"{split}-{index}" for index in range(count))
        super().__init__("generated", names, np.zeros(count, np.int64))
        self.shape, self.split = spec.preprocessing.image_shape, split
        if spec.regression:
            self.labels = np.sin(np.arange(count, dtype=np.float64))
        elif spec.multi_label:
            self.labels = np.eye(count, len(spec.classes), dtype=np.int8)
        elif spec.classes:
            self.labels = (np.arange(count) % len(spec.classes)).astype(np.int32)

    def read(self, index: int) -> Payload:
        rng = generator(0, Stream.GENERATED, self.split, index)
        return rng.integers(0, 256, self.shape, np.uint8)


def generated_data(spec: ModelSpec, train: int, val: int) -> DataSet:
    return DataSet(_Generated(spec, train, 0), _Generated(spec, val, 1), None, spec.classes)
