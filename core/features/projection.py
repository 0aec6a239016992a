"""Wide features in few dimensions, so that a head is solved in milliseconds, and the way back."""

from __future__ import annotations

from typing import Sequence, Union

import numpy as np

#: For each view, the weights of the features' equal parts.
PartWeights = Sequence[Union[Sequence[float], np.ndarray]]
#: Up to this many images, nothing is lost.
MOST_COMPONENTS = 1024
_MOST_SAMPLED = 2048
_VALUES_AT_A_TIME = 1 << 24
#: Of the median: a feature that hardly varies would get a weight that new images blow up.
_LEAST_SPREAD = 0.05


class Projection:
    """Standardises features, and gives their main components for each weighting of their parts.

    Each weighting is a view, in which an image's squared length is one on average.
    """

    def __init__(
        self, part_weights: PartWeights, rescale: bool = True, most: int | None = None
    ) -> None:
        self.part_weights, self.rescale, self.most = part_weights, rescale, most or MOST_COMPONENTS
        #: The components of each view.
        self.widths = [1]

    def fit(self, *sets: np.ndarray) -> Projection:
        step = -(-sum(map(len, sets)) // _MOST_SAMPLED)
        x = np.concatenate([features[::step] for features in sets], dtype=np.float32)
        self.mean = x.mean(0)
        x -= self.mean
        spread = np.sqrt(np.square(x).mean(0))
        usual = np.median(spread[spread > 0]) if spread.any() else np.float32(1)
        spread = spread.clip(_LEAST_SPREAD * usual) if self.rescale else np.full_like(spread, usual)
        #: Each view's columns, and its matrix from those to components.
        self.views: list[tuple[np.ndarray | slice, np.ndarray]] = []
        for weights in self.part_weights:
            factors = (
                np.sqrt(weights).astype(np.float32).repeat(len(spread) // len(weights)) / spread
            )
            used = np.flatnonzero(factors)
            is_a_run = used[-1] - used[0] < len(used)  # A slice is read without a copy.
            columns = slice(used[0], used[-1] + 1) if is_a_run else used
            matrix = (
                _components(x[:, columns] * factors[columns], self.most) * factors[columns, None]
            )
            self.views.append((columns, matrix))
        self.widths = [matrix.shape[1] for _, matrix in self.views]
        return self

    def transform(self, *sets: np.ndarray) -> np.ndarray:
        """float32 [images, the views' components side by side], the largest of each view first."""
        result = np.empty((sum(map(len, sets)), sum(self.widths)), np.float32)
        step, done = max(1, _VALUES_AT_A_TIME // len(self.mean)), 0
        for x in (y[n : n + step] - self.mean for y in sets for n in range(0, len(y), step)):
            result[done : done + len(x)] = np.hstack([x[:, a] @ b for a, b in self.views])
            done += len(x)
        return result

    def on_features(self, weight: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A linear layer of the components, as one of the features."""
        whole = np.zeros((len(weight), len(self.mean)), np.float32)
        for (columns, matrix), part in zip(self.views, np.split(weight, np.cumsum(self.widths), 1)):
            whole[:, columns] += part.astype(np.float32) @ matrix.T
        return whole, bias - whole @ self.mean


def _components(x: np.ndarray, most: int) -> np.ndarray:
    """[width, components], scaled to a total variance of one. From the smaller Gram matrix."""
    is_wide = len(x) < x.shape[1]
    values, vectors = np.linalg.eigh((x @ x.T if is_wide else x.T @ x).astype(np.float64))
    count = int(np.clip((values > 1e-6 * values[-1]).sum(), 1, most))
    values, vectors = values[::-1][:count].clip(1e-12), vectors[:, ::-1][:, :count]
    vectors = vectors * np.sqrt(len(x) / values.sum()) * (values > 1e-12)
    if is_wide:
        return x.T @ (vectors / np.sqrt(values)).astype(np.float32)
    return vectors.astype(np.float32)
