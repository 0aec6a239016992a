"""Turning held-out logits into probabilities that can be trusted, and those into decisions."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from ...util.config.spec import Thresholds
from ..label_kinds import kind_of
from ..label_kinds.kind import LabelKind
from .intervals import counted_bound, expected_bound

_LOG_TEMPERATURES = (-2.1, 2.8)
#: The precisions of the priors: of the log temperature, and of the bias between two classes.
_TEMPERATURE_PENALTY, _BIAS_PENALTY = 2.0, 0.25
_RARE = np.array([0.001, 0.002, 0.005, 0.01])
_THRESHOLDS = np.r_[_RARE, np.linspace(0.02, 0.98, 97), 1 - _RARE[::-1]]
#: A threshold leaves one half only for more than this gain.
_NEGLIGIBLE = 0.002
#: Nearer to 0 or 1, a float32 probability is mostly rounding.
_LEAST_CHANCE = 1e-6


@dataclass(frozen=True)
class Calibration:
    temperature: float = 1.0
    #: Added to each class's logit, after the division.
    offsets: np.ndarray | float = 0.0
    thresholds: Thresholds = None

    def __call__(self, outputs: np.ndarray) -> np.ndarray:
        return outputs / self.temperature + self.offsets


def calibrate(logits: np.ndarray, labels: np.ndarray, offsets: np.ndarray | float) -> Calibration:
    """The temperature, and each class's bias beyond `offsets`, with the least log loss.

    Held-out outputs of a rare class shrink towards the common ones, which no temperature can mend.
    The more classes there are, the more their biases would only follow noise. As in Platt scaling
    the labels are doubted a little, so that a few images that are all right give no certainty.
    """
    kind, (count, classes) = kind_of(labels), logits.shape
    if not kind.has_probabilities:
        return Calibration()
    doubt = 1 / (count + 2)
    if kind.is_exclusive:
        targets = (1 - doubt) * kind.targets(labels, classes) + doubt / classes
        is_known, choices = np.ones((count, 1), bool), np.ones(count)
        bias_penalty = _BIAS_PENALTY * classes**2 / 2
    else:
        targets, is_known = np.clip(labels, doubt, 1 - doubt), labels >= 0
        choices, bias_penalty = is_known.sum(1), _BIAS_PENALTY
    penalties = np.r_[_TEMPERATURE_PENALTY, np.full(classes, bias_penalty)]

    def loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        scaled = logits / np.exp(values[0])
        outputs = scaled + offsets + values[1:]
        errors = (kind.beliefs(outputs) - targets) * is_known
        loss = choices @ kind.losses(outputs, labels, doubt) + penalties @ np.square(values) / 2
        return loss, np.r_[-(errors * scaled).sum(), errors.sum(0)] + penalties * values

    bounds = [_LOG_TEMPERATURES, *[(None, None)] * classes]
    found = minimize(loss_and_gradient, np.zeros(1 + classes), jac=True, bounds=bounds).x
    return Calibration(float(np.exp(found[0])), found[1:])


def likely_shares(counts: np.ndarray) -> np.ndarray:
    """The classes' shares, drawn towards even as far as chance explains them (James-Stein)."""
    even = counts.mean()
    chi_squared = np.square(counts - even).sum() / even
    kept = max(0.0, 1 - (len(counts) - 1) / max(chi_squared, 1e-9))
    return (even + kept * (counts - even)) / counts.sum()


def has_thresholds(kind: LabelKind, classes: int) -> bool:
    """Whether each answer is a yes or a no."""
    return kind.has_probabilities and (classes == 2 or not kind.is_exclusive)


def metric_thresholds(logits: np.ndarray, kind: LabelKind, metric: str | None) -> Thresholds:
    """A threshold for each of several labels, or for the second of two classes.

    Each maximises the score that the calibrated probabilities expect, which is far steadier than
    the score on a few labels. That is `metric` if a threshold changes it, and else F1.
    """
    if not has_thresholds(kind, logits.shape[1]):
        return None
    chances, several = kind.beliefs(logits).T, not kind.is_exclusive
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
    return round(float(good[np.abs(good - 0.5).argmin()]), 3)


def catching(
    held_out: np.ndarray, is_member: np.ndarray, pile: np.ndarray, share: float, usual: float
) -> float:
    """The threshold that `share` of a class's new images reach, from probabilities of the class.

    Above the `usual` one, it is only as high as it takes to spare a false alarm.
    """
    bound = counted_bound(held_out[is_member], share)
    bound = expected_bound(pile, pile, share) if bound is None else bound
    spared = held_out[~is_member & (held_out < bound)]
    needed = max(usual, spared.max(initial=0) + _LEAST_CHANCE)
    return float(np.clip(min(bound, needed), _LEAST_CHANCE, 1 - _LEAST_CHANCE))
