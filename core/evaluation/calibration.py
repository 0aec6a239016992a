"""Turning held-out logits into probabilities that can be trusted, and those into decisions."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize_scalar

from ..label_kinds import kind_of
from ..label_kinds.scoring import probabilities

_LOG_TEMPERATURES = (-2.1, 2.8)
_THRESHOLDS = np.linspace(0.02, 0.98, 97)
#: A threshold leaves one half only for more than this gain.
_NEGLIGIBLE = 0.002


@dataclass(frozen=True)
class Calibration:
    temperature: float = 1.0
    #: Added to each class's logit, after the division.
    offsets: np.ndarray | float = 0.0
    thresholds: tuple[float, ...] | None = None

    def __call__(self, outputs: np.ndarray) -> np.ndarray:
        return outputs / self.temperature + self.offsets


def temperature(
    logits: np.ndarray, labels: np.ndarray, offsets: np.ndarray | float, weights: np.ndarray
) -> float:
    """The divisor of the logits with the least log loss.

    As in Platt scaling the labels are doubted a little, so that a few images that are all right
    do not make the model certain.
    """
    kind = kind_of(labels)
    if not kind.has_probabilities:
        return 1.0

    def loss(power: float) -> float:
        return weights @ kind.losses(
            logits / np.exp(power) + offsets, labels, 1 / (len(labels) + 2)
        )

    found = minimize_scalar(
        loss, bounds=_LOG_TEMPERATURES, method="bounded", options={"xatol": 0.01}
    )
    return float(np.exp(found.x))


def likely_shares(counts: np.ndarray) -> np.ndarray:
    """The classes' shares, drawn towards even as far as chance explains them (James-Stein)."""
    even = counts.mean()
    chi_squared = np.square(counts - even).sum() / even
    kept = max(0.0, 1 - (len(counts) - 1) / max(chi_squared, 1e-9))
    return (even + kept * (counts - even)) / counts.sum()


def thresholds(logits: np.ndarray, several: bool, metric: str | None) -> tuple[float, ...] | None:
    """A threshold for each of several labels, or for the second of two classes.

    Each maximises the score that the calibrated probabilities expect, which is far steadier than
    the score on a few labels. That is `metric` if a threshold changes it, and else F1.
    """
    if not several and logits.shape[1] != 2:
        return None
    chances = probabilities(logits, several).T
    return tuple(_threshold(p, several, metric) for p in (chances if several else chances[1:]))


def _threshold(p: np.ndarray, several: bool, metric: str | None) -> float:
    given = p >= _THRESHOLDS[:, None]
    hits, rejections = given @ p, ~given @ (1 - p)
    positives, negatives = p.sum() + 1e-9, (1 - p).sum() + 1e-9
    if metric == "acc1":
        expected = (hits + rejections) / len(p)
    elif metric == "balanced_acc":
        expected = (hits / positives + rejections / negatives) / 2
    else:
        expected = 2 * hits / (given.sum(1) + positives)
        if not several:
            expected = (expected + 2 * rejections / ((~given).sum(1) + negatives)) / 2
    good = _THRESHOLDS[expected >= expected.max() - _NEGLIGIBLE]
    return round(float(good[np.abs(good - 0.5).argmin()]), 2)


def decided(logits: np.ndarray, least: tuple[float, ...] | None, several: bool) -> np.ndarray:
    """The logits, shifted so that the usual decision is the one at these thresholds."""
    if least is None:
        return logits
    shifts = np.log(least) - np.log1p(-np.array(least))
    return logits - (shifts if several else np.append(0.0, shifts))
