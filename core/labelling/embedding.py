"""A pool in few dimensions, which grows as its features arrive. It holds only arrays."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.preprocessing import normalize

from ..features.projection import PartWeights, Projection

#: The first images settle the components, of which each view keeps this many.
_SETTLING, _COMPONENTS = 1024, 384
_LEADING, _PIXEL_DIMENSIONS = 96, 512
#: Redundant images' thumbnails correlate this well, and their features lie within this squared
#: distance, where that of two typical images is 2. Noise moves the features, and a shift moves the
#: pixels. Parts on a production line have pixels as close, but not features.
_REDUNDANT = ((0.99, 1.0), (0.9, 0.2))


@dataclass(frozen=True)
class Embedding:
    """Each array has a row for every image so far."""

    #: The views' components, side by side.
    x: np.ndarray
    projection: Projection
    #: Thumbnails of unit length, whose product is their correlation.
    pixels: np.ndarray
    is_readable: np.ndarray

    def __len__(self) -> int:
        return len(self.x)

    def leading(self, rows: np.ndarray) -> np.ndarray:
        """Each view's largest components, which are enough to measure distances by."""
        widths = self.projection.widths
        starts = np.cumsum([0, *widths[:-1]])
        views = [self.x[rows, n : n + min(width, _LEADING)] for n, width in zip(starts, widths)]
        return np.hstack(views) / np.float32(np.sqrt(len(views)))

    def are_redundant(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """bool [first, second]: whether they are so alike that one label tells the other."""
        if not (len(first) and len(second)):
            return np.zeros((len(first), len(second)), bool)
        ours, theirs = (self.pixels[rows].astype(np.float32) for rows in (first, second))
        distances = euclidean_distances(self.leading(first), self.leading(second), squared=True)
        correlations = ours @ theirs.T
        return np.any([(correlations > x) & (distances < y) for x, y in _REDUNDANT], axis=0)


class Embedder:
    def __init__(self, images: int, part_weights: PartWeights) -> None:
        self.part_weights = part_weights
        self.projection = Projection(part_weights, most=_COMPONENTS)
        self.pixels = np.zeros((images, _PIXEL_DIMENSIONS), np.float16)
        self.is_readable, self.count = np.zeros(images, bool), 0
        self.x = np.zeros((images, 1), np.float32)
        self.first: list[np.ndarray] = []

    def add(self, features: np.ndarray, thumbnails: np.ndarray, found: np.ndarray) -> Embedding:
        """The next images. An embedding that was returned before stays as it is."""
        rows, self.count = self.count + np.flatnonzero(found), self.count + len(found)
        self.is_readable[rows] = True
        if len(rows):
            small = thumbnails[found].astype(np.float32)
            # The added constant lets two blank images correlate.
            small += 1e-5 - small.mean(1, keepdims=True)
            self.pixels[rows] = normalize(small @ _random_directions(small.shape[1]))
            self._project(rows, features[found])
        x, pixels, readable = (a[: self.count] for a in (self.x, self.pixels, self.is_readable))
        return Embedding(x, self.projection, pixels, readable)

    def _project(self, rows: np.ndarray, features: np.ndarray) -> None:
        if sum(map(len, self.first)) < _SETTLING:
            self.first.append(features)
            rows, features = np.flatnonzero(self.is_readable), np.concatenate(self.first)
            self.projection = Projection(self.part_weights, most=_COMPONENTS)
            self.projection.fit(features[:: -(-len(rows) // _SETTLING)])
            self.x = np.zeros((len(self.x), sum(self.projection.widths)), np.float32)
        self.x[rows] = self.projection.transform(features)


@functools.lru_cache(maxsize=1)
def _random_directions(width: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((width, _PIXEL_DIMENSIONS), np.float32)
