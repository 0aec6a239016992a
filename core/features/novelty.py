"""The limits beyond which an image is unlike those of a fit: as a whole, or in one spot."""

from __future__ import annotations

import numpy as np
from scipy.special import stdtrit
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from ..evaluation.intervals import counted_bound
from .folds import deal_folds

_MOST_DIRECTIONS, _IMAGES_A_DIRECTION, _FOLDS = 64, 4, 4
#: Where n images are too few to count false alarms, their farthest gets this / n more room.
_ROOM = 10
_ROUNDING = 1e-7
#: A class's spread of oddness is drawn to that of all classes, as if by so many more images.
_POOLED_IMAGES = 4
#: Stored features are rounded by about this much.
_LEAST_ROOM = 1e-3


def familiar_region(
    descriptors: np.ndarray, groups: np.ndarray, false_alarms: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """A `Limits`' centre, directions and most distance: Mahalanobis's, of unit-length features.

    The distance is that of images, and groups, which the other two were not made from.
    The share `false_alarms` of those lie beyond it.
    """
    unit = normalize(descriptors.astype(np.float32))
    count = min(_MOST_DIRECTIONS, min(unit.shape) // _IMAGES_A_DIRECTION)
    folds = deal_folds(np.zeros(len(unit), int), groups, _FOLDS, 0)
    distances = np.full(len(unit), 4.0)
    for own in (folds == n for n in np.unique(folds)):
        if not own.all():
            centre, directions = _gaussian(unit[~own], count)
            apart = unit[own] - centre
            distances[own] = np.square(apart).sum(1) - np.square(apart @ directions.T).sum(1)
    counted = counted_bound(-distances, 1 - false_alarms)
    farthest = distances.max() * (1 + _ROOM / len(unit)) if counted is None else -counted
    return (*_gaussian(unit, count), float(farthest + _ROUNDING))


def most_oddness(
    oddness: np.ndarray, said: np.ndarray, classes: int, false_alarms: float
) -> tuple[float, ...]:
    """For each class, a limit for the logarithm of its images' oddness. `said` is their class.

    Each is Student's bound for a new image. Oddness has a long tail, so all are then stretched
    until the share `false_alarms` of these images lie beyond, or none if they are too few to count.
    """
    counts = np.bincount(said, minlength=classes)
    means = np.bincount(said, oddness, classes) / counts.clip(1)
    squares = np.bincount(said, np.square(oddness - means[said]), classes)
    freedom = (counts - 1).clip(0)
    pooled = squares.sum() / max(1, freedom.sum())
    spreads = np.sqrt((squares + _POOLED_IMAGES * pooled) / (freedom + _POOLED_IMAGES))
    reach = stdtrit(freedom + _POOLED_IMAGES, 1 - false_alarms) * np.sqrt(1 + 1 / counts.clip(1))
    room = (spreads * reach).clip(_LEAST_ROOM)
    ratios = (oddness - means[said]) / room[said]
    counted = counted_bound(-ratios, 1 - false_alarms)
    stretch = max(1.0, ratios.max()) if counted is None else -counted
    limits = means + stretch * room + _LEAST_ROOM
    return tuple(np.where(counts > 0, limits, limits[counts > 0].max()).tolist())


def _gaussian(unit: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Probabilistic PCA: the main directions have their own variance, and the rest share one."""
    apart = unit - (centre := unit.mean(0))
    _, lengths, directions = randomized_svd(apart, max(1, count), n_iter=2, random_state=0)
    squares = np.square(lengths).clip(1e-12)
    rest = max(0.0, np.square(apart).sum() - squares.sum()) / max(1, unit.shape[1] - len(squares))
    return centre, (directions * np.sqrt((1 - rest / squares).clip(0))[:, None]).astype(np.float32)
