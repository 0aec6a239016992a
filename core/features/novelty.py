"""How unlike the images of a fit another is: the Mahalanobis distance of unit-length features."""

from __future__ import annotations

import numpy as np
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from ..evaluation.intervals import counted_bound
from .folds import deal_folds

_MOST_DIRECTIONS, _IMAGES_A_DIRECTION, _FOLDS = 64, 4, 4
#: Where n images are too few to count false alarms, their farthest gets this / n more room.
_ROOM = 10
_ROUNDING = 1e-7


def familiar_region(
    descriptors: np.ndarray, groups: np.ndarray, false_alarms: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """A `Limits`' centre, directions and most distance.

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


def _gaussian(unit: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Probabilistic PCA: the main directions have their own variance, and the rest share one."""
    apart = unit - (centre := unit.mean(0))
    _, lengths, directions = randomized_svd(apart, max(1, count), n_iter=2, random_state=0)
    squares = np.square(lengths).clip(1e-12)
    rest = max(0.0, np.square(apart).sum() - squares.sum()) / max(1, unit.shape[1] - len(squares))
    return centre, (directions * np.sqrt((1 - rest / squares).clip(0))[:, None]).astype(np.float32)
