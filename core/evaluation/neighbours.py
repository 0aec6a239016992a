"""Nearest neighbours, and a varied choice of images."""

from __future__ import annotations

import warnings

import numpy as np

_SHORTLIST = 10


def nearest(queries: np.ndarray, known: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Distances and indices, [queries, count], the nearest first."""
    from sklearn.neighbors import NearestNeighbors

    finder = NearestNeighbors(n_neighbors=min(count, len(known)), algorithm="brute")
    return finder.fit(known).kneighbors(queries)


def varied_choice(features: np.ndarray, doubt: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Doubtful images that are unlike each other, the most doubtful first.

    The most doubtful are clustered, weighted by doubt, and each cluster gives its central image
    (Zhdanov, 2019).
    """
    from sklearn.cluster import KMeans

    short = np.argsort(-doubt, kind="stable")[: _SHORTLIST * count]
    if len(short) <= count:
        return short
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of copies, which leave fewer clusters.
        clusters = KMeans(count, n_init=1, random_state=seed)
        clusters.fit(features[short], sample_weight=doubt[short] + 1e-9)
    centres = clusters.cluster_centers_.astype(features.dtype)
    central = np.unique(nearest(centres, features[short], 1)[1])
    others = np.setdiff1d(np.arange(len(short)), central)[: count - len(central)]
    return short[np.union1d(central, others)]
