"""Outputs from the features that a fit has stored, so that its pile needs no second pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generator, Iterable

import numpy as np

from ...util.data.digests import digests
from ...util.data.samples import Samples
from ..evaluation.reconstruction import evenly_spaced
from ..features.solved_head import head_of
from ..features.sources import descriptors_in
from ..features.store import Store
from ..weights import Weights
from .predictions import Result

#: If the store has none of so many images, the others are not read to look for them.
_TRIED = 64
_IMAGES_AT_A_TIME = 1024


@dataclass(frozen=True)
class StoredOutputs:
    samples: Samples
    #: The images that the store has, in order; and their logits, and descriptors in float16.
    indices: np.ndarray
    logits: np.ndarray
    descriptors: np.ndarray

    @classmethod
    def find(cls, store: Store, weights: Weights, samples: Samples) -> StoredOutputs | None:
        tried = samples.subset(evenly_spaced(len(samples), _TRIED))
        if not len(store) or not store.has(digests(tried)).any():
            return None
        head, parts = head_of(weights, in_label_units=False), []
        for rows in np.array_split(np.arange(len(samples)), -(-len(samples) // _IMAGES_AT_A_TIME)):
            stored = store.read(digests(samples.subset(rows)))
            features = stored.values[stored.found]
            descriptors = descriptors_in(features, weights.spec)
            parts.append((rows[stored.found], head(features).astype(np.float32), descriptors))
        return cls(samples, *map(np.concatenate, zip(*parts)))

    @property
    def missing(self) -> np.ndarray:
        return np.delete(np.arange(len(self.samples)), self.indices)

    def merged(
        self, computed: Iterable[tuple[Result, np.ndarray]]
    ) -> Generator[tuple[Result, np.ndarray], None, None]:
        """Batches of all the images in order, from those of the `missing` ones."""
        missing, done, start = self.missing, 0, 0
        for result, outputs in computed:
            done += len(result) + len(result.unreadable)
            end = missing[done - 1] + 1
            indices, stored = self._between(start, end)
            indices = np.r_[indices, missing[result.indices]]
            order, start = indices.argsort(), end
            yield self._result(indices[order], result.unreadable), np.r_[stored, outputs][order]
        for first in range(start, len(self.samples), _IMAGES_AT_A_TIME):
            indices, stored = self._between(first, first + _IMAGES_AT_A_TIME)
            yield self._result(indices, []), stored

    def _between(self, start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        rows = slice(*np.searchsorted(self.indices, [start, end]))
        return self.indices[rows], np.hstack([self.logits[rows], self.descriptors[rows]])

    def _result(self, indices: np.ndarray, unreadable: list[str]) -> Result:
        return Result([self.samples.name(index) for index in indices], indices, unreadable)
