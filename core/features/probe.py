"""One source's features of the labelled images and the pool, and the heads that they give."""

from __future__ import annotations

import functools
from typing import Any, Sequence

import numpy as np

from ...util.data.batches.batch_fields import target_scale
from ..label_kinds import kind_of
from .heads import MOST_TARGETS, Linear, RidgeHead, class_means
from .projection import Projection
from .propagation import neighbour_graph

#: The pool's images that others may have as neighbours. Cross-validation uses only these.
_ANCHORS = 4096


class Probe:
    """Heads work on components: `components` leads there, and `on_features` back.

    `rows` are labelled images to learn from. The others are then no part of the pool either.
    """

    def __init__(
        self,
        features: np.ndarray,
        pool: np.ndarray,
        labels: np.ndarray,
        groups: np.ndarray,
        outputs: int,
        part_weights: Sequence[Sequence[float]] = ((1.0,),),
        rescale: bool = True,
    ) -> None:
        #: Heads work in float32, so numbers are standardised by this mean and deviation.
        self.kind, self.width, self.scale = kind_of(labels), outputs, (0.0, 1.0)
        if not self.kind.has_probabilities:
            self.scale = target_scale(labels) if np.ptp(labels) else (float(labels[0]), 1.0)  # type: ignore[assignment]
            labels = ((labels - self.scale[0]) / self.scale[1]).astype(np.float32)
        self.labels, self.groups, self.count = labels, groups, len(labels)
        pool = pool[: max(0, MOST_TARGETS // outputs - self.count)]
        self.projection = Projection(part_weights, rescale).fit(features, pool)
        #: The labelled images' components, and then the pool's.
        self.x = self.projection.transform(features, pool)
        self.pool = np.arange(self.count, len(self.x))

    @functools.cached_property
    def graph(self) -> Any:
        anchors = min(len(self.x), self.count + _ANCHORS)
        return neighbour_graph(self.x, self.projection.widths, anchors)

    def components(self, features: np.ndarray) -> np.ndarray:
        return self.projection.transform(features)

    def outputs(self, head: Linear, x: np.ndarray) -> np.ndarray:
        """Logits, or numbers in the labels' units."""
        return head(x).astype(np.float64) * self.scale[1] + self.scale[0]

    def on_features(self, head: Linear) -> Linear:
        return Linear(*self.projection.on_features(head.weight, head.bias))

    def alone(self, rows: np.ndarray) -> Linear:
        """The head of the labels alone."""
        if self.kind.is_exclusive and self.count * self.width > MOST_TARGETS:
            return class_means(self.x[rows], self.labels[rows], self.width)
        return self._fitted(rows).linear

    def soft_targets(
        self, rows: np.ndarray, most: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Soft targets and sample weights for the first `most` images of the pool."""
        return self._soft_targets(self._fitted(rows), rows, self.pool[:most])

    def with_pool(self, rows: np.ndarray, teacher: Probe | None = None) -> Linear:
        """The head of the labels and the pool. `teacher` has other features of the same images."""
        pool = self.pool[: None if len(rows) == self.count else _ANCHORS]
        head = self._fitted(rows)
        soft = (
            teacher.soft_targets(rows, len(pool))
            if teacher
            else self._soft_targets(head, rows, pool)
        )
        return head.taught(self.x[self.count : self.count + len(pool)], *soft)

    def taught(self, soft: np.ndarray) -> Linear:
        """The head of all the labels, and of another model's targets for the pool."""
        head = self._fitted(np.arange(self.count))
        return head.taught(self.x[self.count :], soft, np.ones(len(soft), np.float32))

    def _fitted(self, rows: np.ndarray) -> RidgeHead:
        head = RidgeHead(self.width, self.projection.widths)
        return head.fit(self.x[rows], self.labels[rows], self.groups[rows], self.x[self.count :])

    def _soft_targets(
        self, head: RidgeHead, rows: np.ndarray, pool: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        nodes = np.r_[rows, pool]
        x = self.x[self.count : self.count + len(pool)]
        return head.soft_targets(x, self.graph[nodes][:, nodes])


def deal_folds(strata: np.ndarray, groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Each image's fold, from 0. Groups stay whole, and each stratum is spread over the folds."""
    _, first, member, sizes = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    order = np.lexsort((np.random.default_rng(seed).random(len(first)), -sizes, strata[first]))
    folds, total, own, stratum = np.zeros(len(first), int), np.zeros(count), np.zeros(count), None
    for group in order.tolist():
        if strata[first[group]] != stratum:
            own[:], stratum = 0, strata[first[group]]
        folds[group] = fold = np.lexsort((total, own))[0]
        own[fold] += sizes[group]
        total[fold] += sizes[group]
    return folds[member]
