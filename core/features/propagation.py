"""Smoothing beliefs over the graph of nearest neighbours."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

_NEIGHBOURS, _COMPONENTS = 10, 128
#: The share of an image's belief that comes from its neighbours, and the rounds of that.
_BORROWED, _ROUNDS = 0.4, 6


def neighbour_graph(x: np.ndarray, widths: Sequence[int], anchors: int) -> Any:
    """A symmetric sparse matrix. Each image is joined to its nearest among the first `anchors`."""
    starts = np.cumsum([0, *widths[:-1]])
    views = [x[:, start : start + min(width, _COMPONENTS)] for start, width in zip(starts, widths)]
    unit = normalize(np.hstack(views))
    finder = NearestNeighbors(n_neighbors=min(1 + _NEIGHBOURS, anchors), algorithm="brute")
    graph = finder.fit(unit[:anchors]).kneighbors_graph(unit, mode="distance")
    is_itself = graph.indices == np.arange(len(x)).repeat(np.diff(graph.indptr))
    graph.data = np.where(is_itself, 0, (1 - np.square(graph.data) / 2).clip(0) ** 3)
    graph.resize(len(x), len(x))
    return (graph + graph.T).astype(np.float32).tocsr()


def smoothed(graph: Any, targets: np.ndarray, beliefs: np.ndarray) -> np.ndarray:
    """The pool's beliefs. The graph's first rows are the labelled images, whose targets stand."""
    steps = normalize(graph[len(targets) :], "l1")
    kept = beliefs * (1 - _BORROWED * np.asarray(steps.sum(1)))
    for _ in range(_ROUNDS):
        beliefs = kept + _BORROWED * (steps @ np.concatenate([targets, beliefs]))
    return beliefs
