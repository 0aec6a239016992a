"""The model behind the suggestions: `fit`'s head on fewer components, so that it takes a moment."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np

from ..evaluation import copies
from ..evaluation.held_out import LEAST_RANDOM, Judge, Verdict
from ..features.evidence import ENOUGH_SCORED
from ..features.folds import folds_of
from ..features.workspace import Head, Workspace
from ..label_kinds import kind_of
from ..label_kinds.kind import ClassKind
from .embedding import Embedding
from .suspects import suspicions

_POOL_IMAGES, _FOLDS = 2000, 5
#: The shares of the labels, in the order that they were given, at which the score is shown.
_CURVE_SHARES, _LEAST_CURVE_LABELS = (1 / 4, 1 / 2, 3 / 4, 1), 10


class Learner:
    """`labels` are those of the embedding's `rows`, and `declared` their groups in the data."""

    def __init__(
        self,
        pool: Embedding,
        rows: np.ndarray,
        labels: np.ndarray,
        classes: Sequence[str],
        declared: np.ndarray | None = None,
    ) -> None:
        self.pool, self.rows, self.labels, self.classes = pool, rows, labels, tuple(classes)
        self.kind = kind_of(labels)
        # A declared group stays in one fold. So do near copies, if that leaves any to score.
        declared = copies.joined(rows if declared is None else declared)
        groups = copies.joined(declared, copies.near_copies(pool.pixels[rows], labels))
        self.groups = groups if self.kind.can_be_judged(labels, groups) else declared
        others = np.setdiff1d(np.flatnonzero(pool.is_readable), rows)[:_POOL_IMAGES]
        x = pool.x[np.r_[rows, others]]
        self.space = Workspace(x, pool.projection, labels, self.groups, len(classes))

    def suggestions(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Every image's suggested label and the model's doubt of it. A number has no doubt."""
        space = self.space
        outputs = space.outputs(space.with_pool(space.every_row), self.pool.x)
        if not isinstance(kind := self.kind, ClassKind):
            return kind.answers(outputs), None
        rarity = (1.0 + kind.counts(self.labels, len(self.classes))) ** -0.25
        return kind.answers(outputs), kind.margins(kind.beliefs(outputs), rarity)

    def held_out(self, head: Head, scored: np.ndarray, most: int) -> np.ndarray:
        """Outputs for the `scored` places, from the first `most` labels outside each one's fold."""
        strata = self.labels.argmax(1) if self.kind.multi_label else self.labels
        folds = folds_of(strata, self.groups, _FOLDS, 0, scored, self.space.every_row < most)
        return self.space.held_out(head, [x for x in folds if len(x.learnt) > 1])[scored]

    def doubts(self) -> tuple[np.ndarray, np.ndarray]:
        """`suspicions` of the labels. The pool's soft targets would echo a wrong one."""
        outputs = self.held_out(self.space.alone, self.space.every_row, len(self.rows))
        return suspicions(outputs, self.labels, self.classes, self.groups)

    def progress(self, is_random: np.ndarray) -> dict[str, Any] | None:
        """The score on the labels that were picked at random, as the labels grew."""
        scored, count = np.flatnonzero(is_random)[:ENOUGH_SCORED], len(self.rows)
        if len(scored) < LEAST_RANDOM:
            return None
        shares = self.kind.targets(self.labels[scored], len(self.classes)).sum(0)
        judge = Judge(self.labels[scored], self.classes, self.groups[scored], shares)
        found: dict[int, Verdict] = {}
        for most in (math.ceil(share * count) for share in _CURVE_SHARES):
            if most >= _LEAST_CURVE_LABELS:
                outputs = self.held_out(self.space.with_pool, scored, most)
                verdict = judge.verdict(outputs, self.kind.is_exclusive)
                found.update({most: verdict} if verdict and verdict.interval else {})
        if count not in found:
            return None
        half = found.get(math.ceil(count / 2))
        return {
            "metric": judge.metric,
            "images": len(scored),
            "curve": [
                {"labels": n, "score": x.score, "interval": x.interval} for n, x in found.items()
            ],
            "lead": half and judge.lead(found[count], half)[0],
        }
