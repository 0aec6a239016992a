"""Scoring and comparing models by their outputs for images that they did not train on."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Mapping, Sequence

import numpy as np

from ...util.config.operating_point import thresholds_with
from ...util.config.spec import Thresholds
from ...util.data.batches.batch_fields import are_known
from ...util.errors import UserError
from ..label_kinds import kind_of
from ..label_kinds.kind import LabelKind
from ..label_kinds.scoring import Scores, wilson
from .calibration import (
    Calibration,
    calibrate,
    catching,
    has_thresholds,
    likely_shares,
    metric_thresholds,
)
from .intervals import share_interval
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
    #: The scored images.
    rows: np.ndarray
    #: The images that models are compared on, which include those that a model picked; their
    #: calibrated outputs; and their log losses or squared errors, weighted as the metric weighs
    #: their classes.
    compared: np.ndarray
    outputs: np.ndarray
    losses: np.ndarray

    def outputs_of(self, rows: np.ndarray) -> np.ndarray:
        return self.outputs[np.searchsorted(self.compared, rows)]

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
    #: By class, the percentage of its images that must get that answer.
    catch: Mapping[int, float] = field(default_factory=dict)

    @property
    def metric(self) -> str:
        return metric_for(self.labels, self.asked)

    @property
    def kind(self) -> LabelKind:
        return kind_of(self.labels)

    def blank(self) -> np.ndarray:
        return np.full((len(self.labels), len(self.classes)), np.nan)

    def verdict(
        self,
        outputs: np.ndarray,
        is_balanced: bool = False,
        given: Calibration | None = None,
        pool: np.ndarray | None = None,
    ) -> Verdict | None:
        """Calibrated on these outputs, unless that is `given`. None if no image has any.

        `is_balanced` says that the outputs take the classes to be equally common. The same model's
        outputs for a `pool` place the threshold of a class to catch.
        """
        compared = np.flatnonzero(are_known(self.labels) & np.isfinite(outputs).all(1))
        if not len(compared):
            return None
        outputs, labels, weights = outputs[compared], self.labels[compared], np.ones(len(compared))
        fitted = given or self.calibration(outputs, labels, is_balanced)
        outputs = fitted(outputs)
        if self.kind.is_exclusive:
            weights = np.bincount(labels)[labels] ** -self._evenness
            weights /= weights.mean()
        weighed = outputs + self.rare_offsets - self._evenness * self._log_shares
        losses = weights * self.kind.losses(weighed, labels)

        is_scored = np.ones(len(compared), bool)
        if self.is_random is not None and self.is_random[compared].any():
            is_scored = self.is_random[compared]
        if not given and self.kind.has_probabilities and np.ptp(outputs, axis=0).any():
            pile = outputs[is_scored] if pool is None else np.r_[outputs, fitted(pool)]
            least = self._thresholds(outputs[is_scored], labels[is_scored], pile)
            fitted = dataclasses.replace(fitted, thresholds=least)
        rows = compared[is_scored]
        scores = self.scores(outputs[is_scored], rows, fitted.thresholds)
        found = Verdict(
            scores.summary[self.metric], None, fitted, scores, rows, compared, outputs, losses
        )
        return dataclasses.replace(found, interval=self._interval(found))

    @property
    def _evenness(self) -> float:
        return _EVENNESS.get(self.asked or "", _HALF_WAY)

    @property
    def _log_shares(self) -> np.ndarray | float:
        """How much commoner than the average each class is."""
        if not self.kind.is_exclusive:
            return 0.0
        return _log_shares(self.counts if self.random_counts is None else self.random_counts)

    @property
    def _has_thresholds(self) -> bool:
        """If so, those serve the metric, and the probabilities stay true to the classes' shares."""
        return has_thresholds(self.kind, len(self.classes))

    @property
    def rare_offsets(self) -> np.ndarray | float:
        """Added to calibrated outputs, they undo the favour that the metric does rare classes."""
        return 0.0 if self._has_thresholds else self._evenness * self._log_shares

    def calibration(
        self, outputs: np.ndarray, labels: np.ndarray, is_balanced: bool
    ) -> Calibration:
        if not self.kind.is_exclusive:
            return calibrate(outputs, labels, 0.0)
        counts = self.counts + 0.5
        learnt = 0.0 if is_balanced else np.log(counts / counts.mean())
        here = self._log_shares
        if self.is_random is None:  # A validation split may have shares of its own.
            here = _log_shares(np.bincount(labels, minlength=len(counts)))
        found = calibrate(outputs, labels, here - learnt)
        offsets = found.offsets + self._log_shares - self.rare_offsets - learnt
        return dataclasses.replace(found, offsets=offsets)

    def _thresholds(self, outputs: np.ndarray, labels: np.ndarray, pile: np.ndarray) -> Thresholds:
        count, usual = len(self.classes), metric_thresholds(outputs, self.kind, self.asked)
        by_class = np.full(count, 1 / count) if usual is None else np.array(usual)
        by_class = np.r_[1 - by_class, by_class] if len(by_class) < count else by_class
        chances, truth = self.kind.beliefs(outputs), self.kind.targets(labels, count) == 1
        in_pile = self.kind.beliefs(pile) if self.catch else pile
        caught = {
            n: catching(chances[:, n], truth[:, n], in_pile[:, n], percent / 100, by_class[n])
            for n, percent in self.catch.items()
        }
        return thresholds_with(usual, caught, count, not self.kind.is_exclusive)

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
        entrants = [winner, *(x for x in rivals if np.isin(winner.compared, x.compared).all())]
        if len(entrants) == 1 or winner.score is None or winner.interval is None:
            return winner
        losses = np.stack([x.losses[np.searchsorted(x.compared, rows)] for x in entrants])
        others = np.array([_loss_beside(x, winner) for x in entrants])
        changes = []
        for draw in self._resamples(rows, len(rows) * len(self.classes)):
            pick = (losses[:, draw].sum(1) + others).argmin()
            rest = np.setdiff1d(range(len(rows)), draw)
            if pick and len(rest):
                theirs, ours = (self._value(x, rows[rest]) for x in (entrants[pick], winner))
                changes.append(theirs - ours)
            else:
                changes.append(0.0)
        change = float(np.nanmean([0.0, *changes]))
        change = max(0.0, change) if self.metric in LOWER_IS_BETTER else min(0.0, change)
        low, high = winner.interval
        interval = (max(min(0.0, low), low + min(0.0, change)), high + max(0.0, change))
        if self.metric in ("r2", "spearman"):
            interval = (low + change, high)
        return dataclasses.replace(winner, score=winner.score + change, interval=interval)

    def scores(self, outputs: np.ndarray, rows: np.ndarray, thresholds: Thresholds) -> Scores:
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

    def _value(self, verdict: Verdict, rows: np.ndarray) -> float:
        """The metric on some of its images, or NaN. The two usual ones take a short cut."""
        labels, outputs = self.labels[rows], verdict.outputs_of(rows)
        thresholds = verdict.calibration.thresholds
        is_plain = self.kind.is_exclusive and self.excluded is None
        if is_plain and self.metric in ("acc1", "balanced_acc"):
            weights = None if self.metric == "acc1" else 1 / np.bincount(labels)[labels]
            is_right = self.kind.answers(outputs, thresholds) == labels
            return 100 * float(np.average(is_right, weights=weights))
        value = self.scores(outputs, rows, thresholds).summary[self.metric]
        return np.nan if value is None else value

    def _interval(self, verdict: Verdict) -> tuple[float, float] | None:
        rows, value = verdict.rows, verdict.score
        if value is None:
            return None
        draws = self._resamples(rows, len(rows) * len(self.classes))
        values = [self._value(verdict, rows[x]) for x in draws]
        if not np.isfinite(values).any():
            return None
        ends = [value, *np.nanpercentile(values, (2.5, 97.5))]
        if self.kind.has_probabilities:  # With no mistake, the bootstrap sees no doubt.
            count = len(set(self.groups[rows]))
            ends += wilson(value / 100 * count, count)
        if self.kind.is_exclusive and self.metric in ("balanced_acc", "macro_f1"):
            return self._over_classes(rows, value, ends)
        return float(min(ends)), float(max(ends))

    def _over_classes(
        self, rows: np.ndarray, value: float, ends: list[float]
    ) -> tuple[float, float]:
        """A mean over classes is as unsure as its smallest, and one with no image is unknown."""
        pairs = np.unique(np.c_[self.labels[rows], self.groups[rows]], axis=0)
        sizes = np.bincount(pairs[:, 0])
        sizes = sizes[sizes > 0]
        worth = len(sizes) ** 2 / np.reciprocal(sizes, dtype=float).sum()
        ends = [*ends, *share_interval(value / 100 * worth, worth)]
        scored = len(sizes) / max(len(sizes), int(np.count_nonzero(self.counts)))
        return float(scored * min(ends)), float(scored * max(ends) + 100 * (1 - scored))


def _log_shares(counts: np.ndarray) -> np.ndarray:
    return np.log(len(counts) * likely_shares(counts + 0.5))
