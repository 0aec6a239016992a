"""The model behind the suggestions: `fit`'s head on fewer components, so that it takes a moment."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np
from scipy.special import logit

from ..evaluation import copies
from ..evaluation.claims import Claims
from ..evaluation.deciding import Pool, decide
from ..evaluation.held_out import LEAST_RANDOM, Judge, Verdict
from ..features.evidence import ENOUGH_SCORED
from ..features.folds import folds_of
from ..features.workspace import Head, Workspace
from ..label_kinds import kind_of
from ..label_kinds.kind import ClassKind
from .embedding import Embedding
from .suspects import suspicions

_POOL_IMAGES, _FOLDS = 2000, 5
#: The shares of the labels, in the order that they were given, at which the score is also shown.
_CURVE_SHARES, _LEAST_CURVE_LABELS = (1 / 4, 1 / 2), 10
#: A model that the user starts from counts as much as so many labels.
_WORTH_OF_A_START = 100
_TARGET, _LEAST_CHANCE = 0.95, 1e-6


@dataclass(frozen=True)
class Assessment:
    """What the model makes of every image, and how far it can be trusted."""

    said: np.ndarray
    confidence: np.ndarray
    is_ok: np.ndarray
    #: None until enough labels were picked at random.
    score: dict[str, Any] | None


class Learner:
    """`labels` are those of the embedding's `rows`, and `declared` their groups in the data.

    `start` has another model's probabilities for every image, with NaN for a class that it lacks.
    """

    def __init__(
        self,
        pool: Embedding,
        rows: np.ndarray,
        labels: np.ndarray,
        classes: Sequence[str],
        declared: np.ndarray | None = None,
        start: np.ndarray | None = None,
    ) -> None:
        self.pool, self.rows, self.labels, self.classes = pool, rows, labels, tuple(classes)
        self.kind, self.start = kind_of(labels), start
        self.declared = rows if declared is None else declared
        #: Without two different labels there is no head, and only a start speaks.
        self.has_head = len(np.unique(labels, axis=0)) > 1 if len(rows) else False

    @functools.cached_property
    def space(self) -> Workspace:
        """A declared group stays in one fold. So do near copies, if that leaves any to score."""
        pool, rows, labels, declared = (
            self.pool,
            self.rows,
            self.labels,
            copies.joined(self.declared),
        )
        groups = copies.joined(declared, copies.near_copies(pool.pixels[rows], labels))
        groups = groups if self.kind.can_be_judged(labels, groups) else declared
        others = np.setdiff1d(np.flatnonzero(pool.is_readable), rows)[:_POOL_IMAGES]
        x = pool.x[np.r_[rows, others]]
        return Workspace(x, pool.projection, labels, groups, len(self.classes))

    @functools.cached_property
    def outputs(self) -> np.ndarray:
        """For every image."""
        if not self.has_head and self.start is not None:
            return self._logits(np.nan_to_num(self.start))
        own = self.space.outputs(self.space.with_pool(self.space.every_row), self.pool.x)
        return self._with_start(own, slice(None), len(self.rows))

    def suggestions(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Every image's suggested label and the model's doubt of it. A number has no doubt."""
        if not isinstance(kind := self.kind, ClassKind):
            return kind.answers(self.outputs), None
        rarity = (1.0 + kind.counts(self.labels, len(self.classes))) ** -0.25
        return kind.answers(self.outputs), kind.margins(kind.beliefs(self.outputs), rarity)

    def doubts(self) -> tuple[np.ndarray, np.ndarray]:
        """`suspicions` of the labels. The pool's soft targets would echo a wrong one."""
        outputs = self._held_out(self.space.alone, self.space.every_row, len(self.rows))
        return suspicions(outputs, self.labels, self.classes, self.space.groups)

    def assess(self, is_random: np.ndarray) -> Assessment:
        """As `fit` would judge it."""
        kind, outputs = self.kind, self.outputs
        assert isinstance(kind, ClassKind)
        judge = verdict = None
        if self.has_head:
            scored = np.argsort(~is_random, kind="stable")[:ENOUGH_SCORED]
            judge = self._judge(is_random)
            verdict = self._verdict(judge, scored, len(self.rows))
        if judge is None or verdict is None:
            said = kind.answers(outputs)
            confidence = kind.confidence(kind.beliefs(outputs), said)
            return Assessment(said, confidence, np.zeros(len(said), bool), None)
        outputs = verdict.calibration(outputs)
        is_new = self.pool.is_readable & ~np.isin(np.arange(len(outputs)), self.rows)
        pool = Pool(outputs[is_new][:_POOL_IMAGES])
        decision, score = decide(judge, verdict, pool, _TARGET), None
        if verdict.interval and is_random[verdict.rows].sum() >= LEAST_RANDOM:
            claim = Claims(judge, verdict, pool, decision).score(verdict)
            score = self._score(judge, verdict, claim)
        confidence = decision.confidence(outputs)
        return Assessment(decision.answers(outputs), confidence, decision.are_sure(outputs), score)

    def _judge(self, is_random: np.ndarray) -> Judge:
        marks = self.kind.targets(self.labels, len(self.classes))
        judge = (self.labels, self.classes, self.space.groups, marks.sum(0))
        if not LEAST_RANDOM <= is_random.sum() < len(is_random):
            return Judge(*judge)
        return Judge(*judge, is_random=is_random, random_counts=marks[is_random].sum(0))

    def _verdict(self, judge: Judge, scored: np.ndarray, most: int) -> Verdict | None:
        outputs = self._held_out(self.space.with_pool, scored, most)
        return judge.verdict(outputs, self.kind.is_exclusive)

    def _score(self, judge: Judge, verdict: Verdict, claim: Verdict) -> dict[str, Any]:
        """With the random picks' own score as the labels grew."""
        count, found = len(self.rows), {}
        for most in (math.ceil(share * count) for share in _CURVE_SHARES):
            earlier = most >= _LEAST_CURVE_LABELS and self._verdict(judge, verdict.rows, most)
            if earlier and earlier.interval:
                found[most] = earlier
        half, found[count] = found.get(math.ceil(count / 2)), verdict
        said = self.kind.answers(verdict.outputs_of(verdict.rows), verdict.calibration.thresholds)
        return {
            "metric": judge.metric,
            "score": claim.score,
            "interval": claim.interval,
            "images": len(verdict.rows),
            "wrong": int((~self.kind.agree(said, self.labels[verdict.rows])).sum()),
            "curve": [
                {"labels": n, "score": x.score, "interval": x.interval} for n, x in found.items()
            ],
            "lead": half and judge.lead(verdict, half)[0],
        }

    def _held_out(self, head: Head, scored: np.ndarray, most: int) -> np.ndarray:
        """Outputs for the `scored` places, from the first `most` labels outside each one's fold."""
        space, strata = self.space, self.labels if self.kind.is_exclusive else self.labels.argmax(1)
        folds = folds_of(strata, space.groups, _FOLDS, 0, scored, space.every_row < most)
        outputs = space.held_out(head, [x for x in folds if len(x.learnt) > 1])
        return self._with_start(outputs, self.rows, most)

    def _with_start(self, outputs: np.ndarray, rows: np.ndarray | slice, labels: int) -> np.ndarray:
        """The start's say shrinks as the labels grow. It has none on a class that it lacks."""
        if self.start is None:
            return outputs
        own, theirs = self.kind.beliefs(outputs), self.start[rows]
        is_known = ~np.isnan(theirs)
        if self.kind.is_exclusive:
            theirs = theirs * (own * is_known).sum(1, keepdims=True)
        share = labels / (labels + _WORTH_OF_A_START)
        return self._logits(np.where(is_known, share * own + (1 - share) * theirs, own))

    def _logits(self, chances: np.ndarray) -> np.ndarray:
        chances = chances.astype(np.float64).clip(_LEAST_CHANCE, 1 - _LEAST_CHANCE)
        return np.log(chances) if self.kind.is_exclusive else logit(chances)
