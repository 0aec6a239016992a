"""Nearest neighbours."""

from __future__ import annotations

import numpy as np


def nearest(queries: np.ndarray, known: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Distances and indices, [queries, count], the nearest first."""
    from sklearn.neighbors import NearestNeighbors

    finder = NearestNeighbors(n_neighbors=min(count, len(known)), algorithm="brute")
    return finder.fit(known).kneighbors(queries)
