"""From which probability on a model's answers are accurate enough to take unchecked."""

from __future__ import annotations

import itertools

import numpy as np
from scipy.special import expit, logit

#: The chance, given the held-out answers, that the limit reaches the target.
_SURENESS = 0.7
#: The chance of being right is expit(offset + slope x logit(probability)), less a share of slips
#: that no confidence prevents. The prior takes the probabilities to be about calibrated.
_OFFSETS, _SLOPES, _SLIPS = np.linspace(-3, 3, 25), np.linspace(0, 2.5, 16), (0, 0.02, 0.05, 0.12)
_OFFSET_SPREAD, _SLOPE_SPREAD, _USUAL_SLIPS = 0.8, 0.4, 0.05
_LEAST_ANSWERS = 5


def least_probability(
    probabilities: np.ndarray, is_right: np.ndarray, target: float
) -> float | None:
    """The lowest limit whose answers are likely to reach the `target` share. None if none is.

    Counting the mistakes above each limit would follow the luck of two or three images, so a
    curve is fitted to all of them.
    """
    order = np.argsort(-probabilities, kind="stable")
    ranked, is_right = probabilities[order], is_right[order]
    grid = np.array(list(itertools.product(_OFFSETS, _SLOPES, _SLIPS)))
    offset, slope, slips = grid.T[..., None]
    chances = (1 - slips) * expit(offset + slope * logit(ranked.clip(1e-4, 1 - 1e-4)))
    prior = (offset / _OFFSET_SPREAD) ** 2 / 2 + ((slope - 1) / _SLOPE_SPREAD) ** 2 / 2
    fit = np.log(np.where(is_right, chances, 1 - chances) + 1e-12).sum(1)
    fit -= (prior + slips / _USUAL_SLIPS)[:, 0]
    posterior, counts = np.exp(fit - fit.max()), np.arange(1, len(ranked) + 1)
    sureness = posterior @ (chances.cumsum(1) / counts >= target) / posterior.sum()
    is_end = np.r_[ranked[:-1] > ranked[1:], True]  # A limit cannot part equal probabilities.
    good = np.flatnonzero((sureness >= _SURENESS) & is_end & (counts >= _LEAST_ANSWERS))
    return float(ranked[good[-1]]) if len(good) else None
