"""Scoring and comparing models by their outputs for images that they did not train on."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...util.data.fields import are_known, are_numbers
from ...util.data.sources import Samples
from ...util.errors import UserError
from . import calibration
from .scores import LOWER_IS_BETTER, score

_RESAMPLES = 200
_Z = 1.96
_NUMBER_METRICS = ("rmse", "mae", "r2", "spearman")


@dataclass(frozen=True)
class Verdict:
    score: float | None
    #: 95%, from the choice of the scored images.
    interval: tuple[float, float] | None
    images: int
    #: The calibrated log loss, or the mean squared error.
    loss: float
    temperature: float
    thresholds: tuple[float, ...] | None
    #: Every score, as docs/scores.md defines them.
    scores: dict[str, Any]


class Judge:
    """Outputs are [images, classes] in the labels' units, with NaN where an image has none."""

    def __init__(self, samples: Samples, classes: tuple[str, ...], asked: str | None) -> None:
        self.samples, self.classes, self.asked = samples, classes, asked
        self.labels = labels = np.asarray(samples.labels)
        self.several, numbers = labels.ndim == 2, are_numbers(labels)
        self.metric = asked or ("rmse" if numbers else "map" if self.several else "acc1")
        if (self.metric in _NUMBER_METRICS) != numbers or (asked == "map" and not self.several):
            kind = "several labels" if self.several else "one label an image"
            kind = "numbers" if numbers else kind
            raise UserError(f"--best_metric {asked} is not a score for {kind}.")
        #: The images that may be scored.
        self.fair = are_known(labels)

    def rows(self, *outputs: np.ndarray) -> np.ndarray:
        return np.flatnonzero(self.fair & np.all([np.isfinite(x).all(1) for x in outputs], axis=0))

    def verdict(self, outputs: np.ndarray, like: Verdict | None = None) -> Verdict:
        """Calibrated on these outputs, or else as in `like`."""
        rows = self.rows(outputs)
        outputs, labels = outputs[rows], self.labels[rows]
        divisor = like.temperature if like else calibration.temperature(outputs, labels)
        outputs, least = outputs / divisor, like.thresholds if like else None
        if not like and not are_numbers(labels) and np.ptp(outputs, axis=0).any():
            least = calibration.thresholds(outputs, self.several, self.asked)
        decided = calibration.decided(outputs, least, self.several)
        scores = self._scores(decided, rows)
        if least:
            plain = self._scores(outputs, rows)
            scores.update({name: plain[name] for name in ("loss", "ece") if name in plain})
        loss = float(calibration.losses(outputs, labels).mean())
        value = scores[self.metric]
        interval = None if value is None else self._interval(decided, rows, value)
        return Verdict(value, interval, len(rows), loss, divisor, least, scores)

    def lead(self, first: np.ndarray, second: np.ndarray) -> float:
        """By how many standard errors `first` is the better, on the images that both have."""
        rows = self.rows(first, second)
        if len(rows) < 2:
            return 0.0
        labels = self.labels[rows]
        both = [x[rows] / calibration.temperature(x[rows], labels) for x in (first, second)]
        if self.asked:
            for index, x in enumerate(both if not are_numbers(labels) else ()):
                least = calibration.thresholds(x, self.several, self.asked)
                both[index] = calibration.decided(x, least, self.several)
            draws = [np.arange(len(rows)), *self._resamples(rows)]
            ours, theirs = (self._values(x, rows, draws) for x in both)
            gains = (theirs - ours) if self.metric in LOWER_IS_BETTER else (ours - theirs)
        else:
            each = calibration.losses(both[1], labels) - calibration.losses(both[0], labels)
            gains = np.array([each.mean(), *(each[draw].mean() for draw in self._resamples(rows))])
        if not np.isfinite(gains[0]) or not gains[0]:
            return 0.0
        return float(gains[0] / max(np.nanstd(gains), abs(gains[0]) * 1e-9))

    def _scores(self, outputs: np.ndarray, rows: np.ndarray) -> dict[str, Any]:
        excluded = None if self.samples.excluded is None else self.samples.excluded[rows]
        return score(outputs, self.labels[rows], self.classes, excluded=excluded).summary

    def _resamples(self, rows: np.ndarray) -> list[np.ndarray]:
        """The bootstrap. A group's images are drawn together, since they tend to fail together."""
        groups = np.arange(len(rows)) if self.samples.groups is None else self.samples.groups[rows]
        names, member = np.unique(groups, return_inverse=True)
        counts = np.random.default_rng(0).multinomial(
            len(names), np.full(len(names), 1 / len(names)), _RESAMPLES
        )
        return [np.repeat(np.arange(len(rows)), times[member]) for times in counts]

    def _values(self, outputs: np.ndarray, rows: np.ndarray, draws: list[np.ndarray]) -> np.ndarray:
        if self.metric == "acc1" and not self.several and self.samples.excluded is None:
            right = 100.0 * (outputs.argmax(1) == self.labels[rows])
            return np.array([right[draw].mean() for draw in draws])
        values = [self._scores(outputs[draw], rows[draw])[self.metric] for draw in draws]
        return np.array(values, float)

    def _interval(
        self, outputs: np.ndarray, rows: np.ndarray, value: float
    ) -> tuple[float, float] | None:
        values = self._values(outputs, rows, self._resamples(rows))
        if not np.isfinite(values).any():
            return None
        ends = [value, *np.nanpercentile(values, (2.5, 97.5))]
        if self.metric not in _NUMBER_METRICS:  # With no mistake, the bootstrap sees no doubt.
            groups = self.samples.groups
            ends += _wilson(value / 100, len(rows) if groups is None else len(set(groups[rows])))
        return float(min(ends)), float(max(ends))


def _wilson(share: float, count: int) -> list[float]:
    centre = (share * count + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(count * share * (1 - share) + _Z**2 / 4) / (count + _Z**2)
    return [100 * max(0.0, centre - half), 100 * min(1.0, centre + half)]
