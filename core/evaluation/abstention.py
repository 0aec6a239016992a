"""Which of a model's answers are accurate enough to take unchecked."""

from __future__ import annotations

import itertools

import numpy as np
from scipy.special import expit, logit

from .intervals import counted_bound, expected_bound

#: The chance, given the held-out answers, that the limit reaches the target.
_SURENESS = 0.85
#: The chance of being right is expit(offset + slope x logit(probability)), less a share of flukes
#: that no confidence prevents. The prior takes the probabilities to be about calibrated.
_OFFSETS, _SLOPES = np.linspace(-3, 3, 25), np.linspace(0, 2.5, 16)
_FLUKES = (0, 0.02, 0.05, 0.12)
_OFFSET_SPREAD, _SLOPE_SPREAD, _USUAL_FLUKES = 0.8, 0.4, 0.02
_LEAST_ANSWERS, _MOST_LIMITS = 5, 400
#: Of the slips that the target allows, the share that the probabilities may expect. The rest is
#: room for their own errors.
_EXPECTED_SLIPS = 0.7


class Reliability:
    """The chance that an answer is right, against its probability, from held-out answers.

    Counting the mistakes above each probability would follow the luck of two or three images, so a
    curve is fitted to all of them.
    """

    def __init__(self, probabilities: np.ndarray, is_right: np.ndarray) -> None:
        self.count = len(is_right)
        grid = np.array(list(itertools.product(_OFFSETS, _SLOPES, _FLUKES)))
        self._offset, self._slope, self._flukes = offset, slope, flukes = grid.T[..., None]
        chances = self._curves(probabilities)
        prior = (offset / _OFFSET_SPREAD) ** 2 / 2 + ((slope - 1) / _SLOPE_SPREAD) ** 2 / 2
        fit = np.log(np.where(is_right, chances, 1 - chances) + 1e-12).sum(1)
        fit -= (prior + flukes / _USUAL_FLUKES)[:, 0]
        odds = np.exp(fit - fit.max())
        self._posterior = odds / odds.sum()

    def accuracy(self, probabilities: np.ndarray) -> float:
        """The share of answers with these probabilities that are right."""
        return float(self._posterior @ self._curves(_ranked(probabilities)).mean(1))

    def least_probability(self, probabilities: np.ndarray, target: float) -> float | None:
        """The lowest limit above which such answers likely reach the `target` share, if any."""
        if self.count < _LEAST_ANSWERS or not len(probabilities):
            return None
        ranked = _ranked(probabilities)
        accuracies = self._curves(ranked).cumsum(1) / np.arange(1, len(ranked) + 1)
        sureness = self._posterior @ (accuracies >= target)
        is_end = np.r_[ranked[:-1] > ranked[1:], True]  # A limit cannot part equal probabilities.
        good = np.flatnonzero((sureness >= _SURENESS) & is_end)
        return float(ranked[good[-1]]) if len(good) else None

    def _curves(self, probabilities: np.ndarray) -> np.ndarray:
        odds = logit(probabilities.clip(1e-4, 1 - 1e-4))
        return (1 - self._flukes) * expit(self._offset + self._slope * odds)


def _ranked(probabilities: np.ndarray) -> np.ndarray:
    """From the highest down, and evenly thinned if they are many."""
    places = np.linspace(0, len(probabilities) - 1, min(len(probabilities), _MOST_LIMITS))
    return np.sort(probabilities)[::-1][places.round().astype(int)]


def least_margin(
    margins: np.ndarray, chances: np.ndarray, of_members: np.ndarray, target: float
) -> float:
    """The margin for one class that the `target` share of its images reach.

    `margins` and `chances` are a pile's. Where the class has enough held-out images, their margins
    `of_members` must agree.
    """
    expected = expected_bound(margins, chances, 1 - _EXPECTED_SLIPS * (1 - target))
    counted = counted_bound(of_members, target)
    return float(expected if counted is None else min(expected, counted))
