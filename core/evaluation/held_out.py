"""Scoring and comparing models by their outputs for images that they did not train on."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np

from ...util.data.batches.batch_fields import are_known
from ...util.errors import UserError
from ..label_kinds import kind_of
from ..label_kinds.kind import LabelKind
from ..label_kinds.scoring import Scores, wilson
from . import calibration
from .calibration import Calibration
from .scores import LOWER_IS_BETTER, score

_RESAMPLES, _LEAST_RESAMPLES, _VALUES_TO_RESAMPLE = 200, 20, 1 << 24
#: How far a metric treats the classes as equally common. A decision that suits F1 lies half-way,
#: and so does the default.
_EVENNESS = {"acc1": 0.0, "balanced_acc": 1.0, "auroc": 0.0}
_HALF_WAY = 0.5
#: Fewer labels that were picked at random give no score worth showing.
LEAST_RANDOM = 10


@dataclass(frozen=True)
class Verdict:
    score: float | None
    #: 95%, from the choice of the scored images.
    interval: tuple[float, float] | None
    calibration: Calibration
    scores: Scores
    #: The scored images, and their outputs, shifted so that the usual decision is the model's.
    rows: np.ndarray
    decided: np.ndarray
    #: The images that models are compared on, which include those that a model picked; and their
    #: log losses or squared errors, weighted as the metric weighs their classes.
    compared: np.ndarray
    losses: np.ndarray

    @property
    def loss(self) -> float:
        return float(self.losses.mean())


def _loss_beside(verdict: Verdict, winner: Verdict) -> float:
    """On the images that took part in the choice, and not in the winner's score."""
    unscored = np.setdiff1d(winner.compared, winner.rows)
    return float(verdict.losses[np.isin(verdict.compared, unscored)].sum())


def metric_for(labels: np.ndarray, asked: str | None) -> str:
    kind = kind_of(labels)
    if asked and asked not in kind.metrics:
        raise UserError(f"--best_metric {asked} is not a score for {kind.description}.")
    return asked or kind.metrics[0]


@dataclass(frozen=True)
class Judge:
    """Outputs are [images, classes] in the labels' units, with NaN where an image has none."""

    labels: np.ndarray
    classes: tuple[str, ...]
    groups: np.ndarray
    #: How many training images each class has.
    counts: np.ndarray
    asked: str | None = None
    excluded: np.ndarray | None = None
    #: The images that were picked at random, if not all were. The others are hard ones, so they
    #: can tell two models apart but would understate both.
    is_random: np.ndarray | None = None
    #: Each class's count among those, where `counts` is no fair sample.
    random_counts: np.ndarray | None = None

    @property
    def metric(self) -> str:
        return metric_for(self.labels, self.asked)

    @property
    def kind(self) -> LabelKind:
        return kind_of(self.labels)

    def blank(self) -> np.ndarray:
        return np.full((len(self.labels), len(self.classes)), np.nan)

    def verdict(
        self, outputs: np.ndarray, is_balanced: bool = False, given: Calibration | None = None
    ) -> Verdict | None:
        """Calibrated on these outputs, unless that is `given`. None if no image has any.

        `is_balanced` says that the outputs take the classes to be equally common.
        """
        rows = np.flatnonzero(are_known(self.labels) & np.isfinite(outputs).all(1))
        if not len(rows):
            return None
        several, evenness = self.kind.multi_label, _EVENNESS.get(self.asked or "", _HALF_WAY)

        def calibrated(rows: np.ndarray) -> tuple[Calibration, np.ndarray]:
            labels, weights = self.labels[rows], np.ones(len(rows))
            if self.kind.is_exclusive:
                weights = np.bincount(labels)[labels] ** -evenness
                weights /= weights.mean()
            offsets = self._offsets(is_balanced, evenness)
            fitted = given or Calibration(
                calibration.temperature(outputs[rows], labels, offsets, weights), offsets
            )
            return fitted, weights * self.kind.losses(fitted(outputs[rows]), labels)

        compared, (fitted, losses) = rows, calibrated(rows)
        if self.is_random is not None and self.is_random[rows].any():
            rows = rows[self.is_random[rows]]
            fitted = calibrated(rows)[0]
        outputs = outputs[rows]
        if not given and (several or len(self.classes) == 2):  # Here a threshold serves the metric.
            fitted = dataclasses.replace(fitted, offsets=self._offsets(is_balanced, 0))
            if np.ptp(outputs, axis=0).any():
                least = calibration.thresholds(fitted(outputs), several, self.asked)
                fitted = dataclasses.replace(fitted, thresholds=least)
        decided = calibration.decided(fitted(outputs), fitted.thresholds, several)
        scores = self._scores(fitted(outputs), rows, fitted.thresholds)
        value = scores.summary[self.metric]
        interval = None if value is None else self._interval(decided, rows, value)
        return Verdict(value, interval, fitted, scores, rows, decided, compared, losses)

    def _offsets(self, is_balanced: bool, evenness: float) -> np.ndarray | float:
        if not self.kind.is_exclusive:
            return 0.0
        counts = self.counts + 0.5
        learnt = 0.0 if is_balanced else np.log(counts / counts.mean())
        fair = counts if self.random_counts is None else self.random_counts + 0.5
        return (1 - evenness) * np.log(len(fair) * calibration.likely_shares(fair)) - learnt

    def lead(self, first: Verdict, second: Verdict) -> tuple[float, int]:
        """By how many standard errors `first` has the lower loss, and on how many shared images."""
        rows, ours, theirs = np.intersect1d(first.compared, second.compared, return_indices=True)
        gains = second.losses[theirs] - first.losses[ours]
        member = np.unique(self.groups[rows], return_inverse=True)[1]
        if len(set(member)) < 2 or not gains.any():
            return 0.0, len(rows)
        gains /= np.abs(gains).max()
        error = np.linalg.norm(np.bincount(member, gains - gains.mean()))
        return float(gains.sum() / max(error, 1e-9)), len(rows)

    def less_luck(self, winner: Verdict, rivals: Sequence[Verdict]) -> Verdict:
        """The winner's score, less what being picked on these same images has added to it.

        The pick is made again in each resample, and scored on the images which that left out
        (Tsamardinos et al., 2018).
        """
        rows = winner.rows
        field = [winner, *(x for x in rivals if np.isin(winner.compared, x.compared).all())]
        if len(field) == 1 or winner.score is None or winner.interval is None:
            return winner
        places = [np.searchsorted(x.rows, rows) for x in field]
        losses = np.stack([x.losses[np.searchsorted(x.compared, rows)] for x in field])
        others = np.array([_loss_beside(x, winner) for x in field])
        changes = []
        for draw in self._resamples(rows, winner.decided.size):
            pick = (losses[:, draw].sum(1) + others).argmin()
            rest = np.setdiff1d(range(len(rows)), draw)
            if pick and len(rest):
                theirs = self._value(field[pick].decided[places[pick][rest]], rows[rest])
                changes.append(theirs - self._value(winner.decided[rest], rows[rest]))
            else:
                changes.append(0.0)
        change = float(np.nanmean([0.0, *changes]))
        change = max(0.0, change) if self.metric in LOWER_IS_BETTER else min(0.0, change)
        low, high = winner.interval
        interval = (max(min(0.0, low), low + min(0.0, change)), high + max(0.0, change))
        if self.metric in ("r2", "spearman"):
            interval = (low + change, high)
        return dataclasses.replace(winner, score=winner.score + change, interval=interval)

    def _scores(self, outputs: np.ndarray, rows: np.ndarray, thresholds: Any = None) -> Scores:
        excluded = None if self.excluded is None else self.excluded[rows]
        return score(
            outputs, self.labels[rows], self.classes, excluded=excluded, thresholds=thresholds
        )

    def _resamples(self, rows: np.ndarray, values: int) -> list[np.ndarray]:
        """The bootstrap. A group's images are drawn together, since they tend to fail together."""
        names, member = np.unique(self.groups[rows], return_inverse=True)
        count = np.clip(_VALUES_TO_RESAMPLE // values, _LEAST_RESAMPLES, _RESAMPLES)
        chances = np.full(len(names), 1 / len(names))
        times = np.random.default_rng(0).multinomial(len(names), chances, count)
        return [np.repeat(np.arange(len(rows)), each[member]) for each in times]

    def _value(self, decided: np.ndarray, rows: np.ndarray) -> float:
        """The metric, or NaN. The two usual ones take a short cut."""
        labels = self.labels[rows]
        is_plain = self.kind.is_exclusive and self.excluded is None
        if is_plain and self.metric in ("acc1", "balanced_acc"):
            weights = None if self.metric == "acc1" else 1 / np.bincount(labels)[labels]
            return 100 * float(np.average(decided.argmax(1) == labels, weights=weights))
        value = self._scores(decided, rows).summary[self.metric]
        return np.nan if value is None else value

    def _interval(
        self, decided: np.ndarray, rows: np.ndarray, value: float
    ) -> tuple[float, float] | None:
        values = [self._value(decided[x], rows[x]) for x in self._resamples(rows, decided.size)]
        if not np.isfinite(values).any():
            return None
        ends = [value, *np.nanpercentile(values, (2.5, 97.5))]
        if self.kind.has_probabilities:  # With no mistake, the bootstrap sees no doubt.
            count = len(set(self.groups[rows]))
            ends += wilson(value / 100 * count, count)
        return float(min(ends)), float(max(ends))
