"""What nearest neighbours tell: whether mirroring is safe, and a varied choice."""

from __future__ import annotations

import warnings

import numpy as np

from ...util.data.fields import are_numbers

_SHORTLIST = 10


def nearest(queries: np.ndarray, known: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Distances and indices, [queries, count], the nearest first."""
    from sklearn.neighbors import NearestNeighbors

    finder = NearestNeighbors(n_neighbors=min(count, len(known)), algorithm="brute")
    return finder.fit(known).kneighbors(queries)


def mirroring_misleads(images: np.ndarray, labels: np.ndarray) -> bool:
    """Whether a nearest-neighbour classifier gets clearly worse once it has mirror images too.

    That is so where left and right decide the label, as with arrows, letters or an offset.
    """
    count = len(images)
    flat, mirrored = (x.reshape(count, -1) for x in (images, images[:, :, ::-1]))
    errors = []
    for known in (flat, np.concatenate([flat, mirrored])):
        others = nearest(flat, known, 3)[1] % count
        said = labels[others[np.arange(count), (others != np.arange(count)[:, None]).argmax(1)]]
        wrong = np.abs(said - labels) if are_numbers(labels) else said != labels
        errors.append(wrong.reshape(count, -1).mean(1))
    harm = errors[1] - errors[0]
    return bool(harm.mean() > 3 * harm.std() / np.sqrt(count))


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
