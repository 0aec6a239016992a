"""Intervals of percentages, and bounds for new values, from few images."""

from __future__ import annotations

import numpy as np
from scipy.special import betaincinv

#: An order statistic is a steady enough bound once this many values lie at or beyond it.
_STEADY = 2


def share_interval(hits: float, count: float, level: float = 0.95) -> tuple[float, float]:
    """Clopper and Pearson's, in percent. The counts may be fractions."""
    tail = (1 - level) / 2
    low = betaincinv(hits, count - hits + 1, tail) if hits > 1e-9 else 0.0
    high = betaincinv(hits + 1, count - hits, 1 - tail) if hits < count - 1e-9 else 1.0
    return 100 * float(low), 100 * float(high)


def grouped_interval(is_hit: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """`share_interval` for as many independent images as these are worth (Korn and Graubard)."""
    share, member = float(is_hit.mean()), np.unique(groups, return_inverse=True)[1]
    sizes = np.bincount(member)
    worth = len(is_hit) ** 2 / np.square(sizes).sum()  # If a group's images always agree.
    variance = np.square(np.bincount(member, is_hit - share)).sum() / len(is_hit) ** 2
    if variance > 0:  # Few groups cannot show that their images are independent.
        measured = share * (1 - share) / variance * (1 - 1 / len(sizes))
        worth = np.clip(measured, worth, min(len(is_hit), worth * len(sizes) ** 0.5))
    return share_interval(share * worth, worth)


def counted_bound(values: np.ndarray, share: float) -> float | None:
    """What `share` of new values reach, whatever their distribution. None if these are too few."""
    beyond = int((len(values) + 1) * (1 - share) + 1e-9)
    return float(np.sort(values)[beyond - 1]) if beyond >= _STEADY else None


def expected_bound(values: np.ndarray, chances: np.ndarray, share: float) -> float:
    """What `share` of a class's images reach, where each counts as much as it is likely to be one.

    That works for a class of three labels, and for labels that a model picked.
    """
    order = values.argsort()
    below = chances[order].cumsum()
    return float(values[order][np.searchsorted(below, (1 - share) * below[-1])])
