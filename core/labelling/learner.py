"""The model behind the suggestions: `fit`'s head on fewer components, so that it takes a moment."""

from __future__ import annotations

import functools
import math
from typing import Any, Sequence

import numpy as np

from ..evaluation import copies
from ..evaluation.held_out import LEAST_RANDOM, Judge, Verdict
from ..features.evidence import ENOUGH_SCORED
from ..features.heads import Linear, RidgeHead
from ..features.probe import deal_folds
from ..features.propagation import neighbour_graph
from ..label_kinds import kind_of
from ..label_kinds.kind import ClassKind
from .embedding import Embedding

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
        self.declared = copies.joined(rows if declared is None else declared)
        others = np.setdiff1d(np.flatnonzero(pool.is_readable), rows)[:_POOL_IMAGES]
        self.x = pool.x[np.r_[rows, others]]
        self.graph = neighbour_graph(self.x, pool.widths, len(self.x))

    def head(self, places: np.ndarray, with_pool: bool = True) -> Linear:
        """Solves a head on the labels at these places in `rows`."""
        others = self.x[len(self.rows) :]
        head = RidgeHead(len(self.classes), self.pool.widths)
        head.fit(self.x[places], self.labels[places], places, others)
        if not (with_pool and len(others)):
            return head.linear
        nodes = np.r_[places, len(self.rows) : len(self.x)]
        return head.taught(others, *head.soft_targets(others, self.graph[nodes][:, nodes]))

    def suggestions(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Every image's suggested label and the model's doubt of it. A number has no doubt."""
        if not isinstance(kind := self.kind, ClassKind):
            mean, std = self.labels.mean(), self.labels.std() or 1.0
            scaled = ((self.labels - mean) / std).astype(np.float32)
            learner = Learner(self.pool, self.rows, scaled, self.classes)
            return mean + std * learner.head(np.arange(len(scaled)))(self.pool.x)[:, 0], None
        logits = self.head(np.arange(len(self.rows)))(self.pool.x)
        rarity = (1.0 + kind.counts(self.labels, len(self.classes))) ** -0.25
        return kind.answers(logits), kind.margins(kind.beliefs(logits), rarity)

    def held_out(self, scored: np.ndarray, most: int, with_pool: bool = True) -> np.ndarray:
        """Outputs for the `scored` places, from the first `most` labels outside each one's fold."""
        groups = self.groups
        strata = self.labels.argmax(1) if self.kind.multi_label else self.labels
        folds = deal_folds(strata[scored], groups[scored], _FOLDS, 0)
        outputs = np.full((len(scored), len(self.classes)), np.nan)
        for own in (folds == n for n in np.unique(folds)):
            places = np.flatnonzero(~np.isin(groups[:most], groups[scored[own]]))
            if len(places) > 1:
                outputs[own] = self.head(places, with_pool)(self.x[scored[own]])
        return outputs

    @functools.cached_property
    def groups(self) -> np.ndarray:
        """A declared group stays in one fold. So do near copies, if that leaves any to score."""
        groups = copies.joined(self.declared, self.pool.are_copies(self.rows, self.rows).argmax(1))
        return groups if self.kind.can_be_judged(self.labels, groups) else self.declared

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
                verdict = judge.verdict(self.held_out(scored, most), self.kind.is_exclusive)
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
